"""Pipeline parallelism: partitions a loss into stages, and runs a schedule over the `stage` axis."""
