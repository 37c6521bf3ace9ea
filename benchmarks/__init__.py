"""Speed and accuracy measurements, run from the checkout as `python -m benchmarks.NAME`."""
