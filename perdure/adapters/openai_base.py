"""The servers that speak OpenAI's two APIs, and how to tell them apart."""

import re
from dataclasses import dataclass, replace

import httpx

from perdure.adapters.base import HttpModel, Service, endpoint
from perdure.errors import ConfigurationError

SERVERS = {
    "openai": Service("https://api.openai.com/v1", ("OPENAI_API_KEY",), "OPENAI_BASE_URL"),
    "azure": Service("", ("AZURE_OPENAI_API_KEY",), "AZURE_OPENAI_ENDPOINT"),
    "deepseek": Service("https://api.deepseek.com", ("DEEPSEEK_API_KEY",), "DEEPSEEK_BASE_URL"),
    "gemini": Service("https://generativelanguage.googleapis.com/v1beta/openai", ("GEMINI_API_KEY",)),
    "groq": Service("https://api.groq.com/openai/v1", ("GROQ_API_KEY",)),
    "mistral": Service("https://api.mistral.ai/v1", ("MISTRAL_API_KEY",)),
    "openrouter": Service("https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",), "OPENROUTER_BASE_URL"),
}
_DOMAINS = {
    "openai.com": "openai",
    "azure.com": "azure",
    "azure.us": "azure",
    "azure-api.net": "azure",
    "deepseek.com": "deepseek",
    "googleapis.com": "gemini",
    "groq.com": "groq",
    "mistral.ai": "mistral",
    "openrouter.ai": "openrouter",
}
_DOMAIN = re.compile(r"\w+://[^/?#]*?([\w-]+\.\w+)(?::\d+)?(?:[/?#]|$)")


@dataclass(eq=False, kw_only=True)
class OpenAIStyleModel(HttpModel):
    """The settings that the two APIs share.

    Attributes:
        server: Whose habits to follow, and whose URL and key to use by default. Unset, the URL tells.
        reasoning_effort: Such as "none", "low" or "high".
    """

    server: str | None = None
    reasoning_effort: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.server is not None and self.server not in SERVERS:
            raise ConfigurationError(
                f"The server {self.server!r} is unknown. Use {', '.join(SERVERS)} or None."
            )

    def _server(self) -> str | None:
        if self.server:
            return self.server
        domain = _DOMAIN.match(self._custom_url().lower() or SERVERS["openai"].url)
        return _DOMAINS.get(domain[1]) if domain else None

    def _service(self) -> Service:
        service = SERVERS[self.server or "openai"]
        domain = _DOMAIN.match(str(self.base_url or "").lower())
        if not self.server and domain and domain[1] in _DOMAINS:
            # OpenAI's key is not for another company's endpoint.
            return replace(service, key_variables=SERVERS[_DOMAINS[domain[1]]].key_variables)
        return service

    async def _headers(self) -> dict[str, str]:
        if self._server() == "azure" and (key := self._api_key()):
            return {"api-key": key}
        return await super()._headers()

    def _endpoint(self, path: str) -> httpx.URL:
        base = self._base()
        # Azure's portal gives out the address of a resource, with no path.
        return endpoint(base, f"/openai/v1{path}" if self._server() == "azure" and base.path == "/" else path)
