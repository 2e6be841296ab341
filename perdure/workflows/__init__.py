"""The deterministic loop. It knows an agent only by name, and holds positions but no content."""

from perdure.workflows.session import SessionWorkflow

__all__ = ["SessionWorkflow"]
