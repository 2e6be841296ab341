"""Models behind the providers' HTTP APIs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from perdure.adapters.base import HttpModel
from perdure.adapters.openai_chat import OpenAIChatModel
from perdure.errors import ConfigurationError

__all__ = ["OpenAIChatModel", "from_name"]

_PROVIDERS: dict[str, Callable[..., HttpModel]] = {
    "openai": OpenAIChatModel,
    **{
        server: partial(OpenAIChatModel, server=server)
        for server in ("azure", "deepseek", "groq", "mistral", "openrouter")
    },
}


def from_name(name: str, **settings: Any) -> HttpModel:
    """The adapter for "provider:model", such as "ollama:qwen3:8b"."""
    provider, _, model = name.partition(":")
    if provider not in _PROVIDERS or not model.strip():
        raise ConfigurationError(
            f"{name!r} names no model. Write PROVIDER:MODEL, with one of {', '.join(_PROVIDERS)}."
        )
    return _PROVIDERS[provider](model, **settings)
