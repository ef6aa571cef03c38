"""Move jobs and results between processes.

An *arena* is one worker's shared memory, in which it builds its results. An *extent* is one array's place in it.
"""
