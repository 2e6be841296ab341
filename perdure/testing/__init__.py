"""Test agents without a provider, and test adapters against the model contract."""

from perdure.testing.contract import Report, Verdict, check_model
from perdure.testing.recording import Exchange, RecordingTransport, ReplayTransport
from perdure.testing.scripted import ScriptedCall, ScriptedModel

__all__ = [
    "Exchange",
    "RecordingTransport",
    "ReplayTransport",
    "Report",
    "ScriptedCall",
    "ScriptedModel",
    "Verdict",
    "check_model",
]
