"""AI agents as durable sessions on Temporal."""
