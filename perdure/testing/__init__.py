"""Test agents without a provider, and test adapters against the model contract."""

from perdure.testing.scripted import ScriptedCall, ScriptedModel

__all__ = ["ScriptedCall", "ScriptedModel"]
