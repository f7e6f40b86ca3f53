"""Benchmarks against PyTorch on the same card, each result checked before it is timed. Run `python -m bench -h`."""
