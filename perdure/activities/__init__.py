"""Where users' code runs: the model call, the tool call, and the bookkeeping around them."""

from perdure.activities.runtime import Runtime
from perdure.activities.service import AgentActivities

__all__ = ["AgentActivities", "Runtime"]
