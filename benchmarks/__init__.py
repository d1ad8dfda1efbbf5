"""Timings of silvamap beside its baselines. Run `python -m benchmarks`."""
