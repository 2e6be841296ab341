"""AG-UI and A2A, as translations of the one event stream."""
