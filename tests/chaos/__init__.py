"""The fault campaign: real workers, Temporal and store under seeded faults. See `python -m chaos --help`."""
