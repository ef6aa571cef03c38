"""Run a job's tasks on workers, and give their results in order.

In this package, a "stream" is one worker's iterator over an iterable dataset. It is not a ``stoker.stream``.
"""
