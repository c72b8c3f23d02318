"""What `unknot replay` is made of: traces, workloads, baselines and the driver. Not public API."""
