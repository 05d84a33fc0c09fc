"""Speed and memory beside peers, in one run. Run each as `python -m benchmarks.NAME`."""
