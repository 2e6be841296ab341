"""Models behind the providers' HTTP APIs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from perdure.adapters.anthropic import AnthropicModel
from perdure.adapters.base import HttpModel
from perdure.adapters.gemini import GeminiModel
from perdure.adapters.ollama import OllamaModel
from perdure.adapters.openai_chat import OpenAIChatModel
from perdure.adapters.openai_responses import OpenAIResponsesModel
from perdure.errors import ConfigurationError

__all__ = [
    "AnthropicModel",
    "GeminiModel",
    "OllamaModel",
    "OpenAIChatModel",
    "OpenAIResponsesModel",
    "from_name",
]

PROVIDERS: dict[str, Callable[..., HttpModel]] = {
    "openai": OpenAIChatModel,
    "openai-responses": OpenAIResponsesModel,
    "anthropic": AnthropicModel,
    "gemini": GeminiModel,
    "vertex": partial(GeminiModel, vertex=True),
    "ollama": OllamaModel,
    **{
        server: partial(OpenAIChatModel, server=server)
        for server in ("azure", "deepseek", "groq", "mistral", "openrouter")
    },
}


def from_name(name: str, **settings: Any) -> HttpModel:
    """The adapter for "provider:model", such as "ollama:qwen3:8b"."""
    provider, _, model = name.partition(":")
    if provider not in PROVIDERS or not model.strip():
        raise ConfigurationError(
            f"{name!r} names no model. Write PROVIDER:MODEL, with one of {', '.join(PROVIDERS)}."
        )
    return PROVIDERS[provider](model, **settings)
