"""An agent's A2A card."""

from importlib.metadata import version
from typing import Any

from a2a import types as a2a
from a2a.utils.constants import PROTOCOL_VERSION_1_0
from google.protobuf.json_format import MessageToDict

from perdure.messages import MEDIA_TYPES
from perdure.results import AgentInfo
from perdure.server import urls
from perdure.server.routing import Caller


def card(caller: Caller, agent: AgentInfo) -> dict[str, Any]:
    request, description = caller.request, agent.description or f"The agent {agent.name}."
    url = f"{request.url.scheme}://{request.url.netloc}{urls.prefix(request)}/agents/{agent.name}/a2a"
    made = a2a.AgentCard(
        name=agent.name,
        description=description,
        version=version("perdure"),
        supported_interfaces=[
            a2a.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=PROTOCOL_VERSION_1_0)
        ],
        capabilities=a2a.AgentCapabilities(streaming=True),
        default_input_modes=["text/plain", "application/json", *MEDIA_TYPES],
        default_output_modes=["text/plain"],
        skills=[a2a.AgentSkill(id=agent.name, name=agent.name, description=description, tags=["chat"])],
    )
    if caller.service.access.uses_keys:
        made.security_schemes["key"].http_auth_security_scheme.scheme = "bearer"
        made.security_requirements.add().schemes["key"].SetInParent()
    return MessageToDict(made)
