"""Runs a host on several cores.

The main process is worker 0. It also locks the directory, keeps the checkpoint, accepts connections, answers
for /health and /metrics, and supervises the other workers, which are its child processes.
"""
