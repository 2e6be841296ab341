"""The routes of both protocols. A2A's SDK is an extra, so it is loaded only when asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ag_ui.core import RunAgentInput
from litestar import Controller, Response
from litestar.exceptions import HTTPException
from litestar.params import FromPath, JSONBody

from perdure.server.bodies import RpcRequest
from perdure.server.protocols import agui_runs
from perdure.server.routing import Calling, answer, route


class ProtocolRoutes(Controller):
    @route(
        "POST",
        "/agents/{agent:str}/ag-ui",
        errors=(409, 413),
        stream=dict[str, Any],
        responses={200: answer(None, "")},
    )
    async def ag_ui_run(
        self, caller: Calling, agent: FromPath[str], data: JSONBody[RunAgentInput]
    ) -> Response[Any]:
        """An AG-UI run, as a stream of that protocol's events. The thread is the session."""
        await caller.agent(agent)
        return await agui_runs.run(caller, caller.session(agent, data.thread_id), data)

    @route("GET", "/agents/{agent:str}/.well-known/agent-card.json", errors=(501,))
    async def a2a_card(self, caller: Calling, agent: FromPath[str]) -> dict[str, Any]:
        """The agent's A2A card."""
        with _needing_extra():
            from perdure.server.protocols.a2a_card import card
        return card(caller, await caller.agent(agent))

    @route("POST", "/agents/{agent:str}/a2a", errors=(413, 501), stream=dict[str, Any])
    async def a2a_call(
        self, caller: Calling, agent: FromPath[str], data: JSONBody[RpcRequest]
    ) -> Response[dict[str, Any]]:
        """A2A 1.0 over JSON-RPC. The context is the session, and a task is a turn."""
        with _needing_extra():
            from perdure.server.protocols.a2a_calls import Call
        await caller.agent(agent)
        return await Call(caller, agent, data).respond()


@contextmanager
def _needing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "a2a":
            raise
        raise HTTPException("A2A needs Perdure's `a2a` extra on the server.", status_code=501) from None
