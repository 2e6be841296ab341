"""Perdure and its peers, doing the same work on the same machine. Run `python -m benchmarks --help`."""
