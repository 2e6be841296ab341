"""Where users' code runs: the model call, the tool call, and the bookkeeping around them."""

from perdure.activities.runtime import Runtime, Settings
from perdure.activities.service import AgentActivities
from perdure.activities.telemetry import Telemetry

__all__ = ["AgentActivities", "Runtime", "Settings", "Telemetry"]
