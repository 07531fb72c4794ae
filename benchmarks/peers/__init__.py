"""The benchmark workloads, implemented on peer products."""
