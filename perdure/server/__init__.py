"""Sessions over HTTP. A process holds no state and no agent code, so any of them serves any session."""

from perdure.server.access import Authenticate
from perdure.server.app import PerdureController, PerdurePlugin, create_app
from perdure.server.runner import serving

__all__ = ["Authenticate", "PerdureController", "PerdurePlugin", "create_app", "serving"]
