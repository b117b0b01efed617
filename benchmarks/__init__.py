"""Stoker's cost beside its peers'. Run `python -m benchmarks` in the checkout."""
