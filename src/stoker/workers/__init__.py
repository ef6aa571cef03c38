"""The life of worker processes.

The *template* is the process that holds the job and forks the workers. The *consumer* is the user's process.
"""
