"""`perdure sessions`."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated

import typer
from rich.table import Column

from perdure.cli.connecting import Json, Roles, Tenant, User, pages, with_client
from perdure.cli.output import json_line, one_line, tell
from perdure.cli.running import T
from perdure.cli.screen import Screen, local_time
from perdure.client import Client
from perdure.memory import Memory
from perdure.principal import Principal
from perdure.results import SessionInfo
from perdure.session import Session

app = typer.Typer(help="List, inspect and control sessions.", no_args_is_help=True)

Id = Annotated[str, typer.Argument(help="The session's id.")]


@app.command("list")
def list_(
    agent: Annotated[str | None, typer.Option(help="Only this agent's.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="At most this many.")] = 50,
    tenant: Tenant = None,
    user: User = None,
    as_json: Json = False,
) -> None:
    """List an owner's sessions, newest first."""

    async def fetch(client: Client) -> list[SessionInfo]:
        found: list[SessionInfo] = []
        async for info in pages(partial(client.sessions, principal=Principal(tenant, user), agent=agent)):
            if len(found) == limit:
                tell(f"These are the newest {limit}. Raise --limit for more.")
                break
            found.append(info)
        return found

    found = with_client(fetch, agent=agent)
    if as_json:
        print(json_line(found))
    elif not found:
        tell("This owner has no sessions. --tenant and --user choose another.")
    else:
        whole_id = min(max(len(info.id) for info in found), 36)  # On one line, it can be copied.
        Screen().table(
            [
                Column("ID", overflow="fold", width=whole_id),
                "Agent",
                Column("Status", no_wrap=True),
                "Updated",
                "First message",
            ],
            ((s.id, s.agent_name, s.status, local_time(s.updated_at), one_line(s.title)) for s in found),
        )


@app.command()
def show(id: Id, tenant: Tenant = None, user: User = None, as_json: Json = False) -> None:
    """Show a session and its conversation."""

    async def fetch(session: Session) -> tuple[SessionInfo, Memory]:
        await session.status()  # It notices a terminated workflow.
        return await session.info(), await session.memory()

    info, memory = _with_session(id, Principal(tenant, user), fetch)
    if as_json:
        print(json_line({**info.model_dump(mode="json"), "memory": memory.model_dump(mode="json")}))
        return
    screen = Screen()
    screen.line(f"Session {info.id} with {info.agent_name}: {info.status}", "bold")
    screen.line(f"Started {local_time(info.created_at)}, updated {local_time(info.updated_at)}", "dim")
    screen.line(f"Workflow {info.workflow_id}", "dim")
    if info.usage:
        screen.line(f"Tokens: {info.usage.input_tokens} in, {info.usage.output_tokens} out", "dim")
    screen.line()
    screen.steps(memory.steps)


@app.command()
def interrupt(id: Id, tenant: Tenant = None, user: User = None, as_json: Json = False) -> None:
    """Stop the running turn. Tools that have begun finish."""
    stopped = _with_session(id, Principal(tenant, user), Session.interrupt)
    sentence = f"Interrupted session {id}." if stopped else f"Session {id} has no running turn."
    print(json_line({"id": id, "interrupted": stopped}) if as_json else sentence)


@app.command()
def resume(
    id: Id, tenant: Tenant = None, user: User = None, roles: Roles = None, as_json: Json = False
) -> None:
    """Carry on an interrupted or failed turn, without waiting for it."""
    turn = _with_session(id, Principal(tenant, user, roles or ()), Session.resume)
    print(json_line({"id": id, "turn_id": turn.id}) if as_json else f"Resumed session {id}.")


@app.command()
def delete(id: Id, tenant: Tenant = None, user: User = None, as_json: Json = False) -> None:
    """Stop a session and erase it from the store."""
    _with_session(id, Principal(tenant, user), Session.delete)
    print(json_line({"id": id, "deleted": True}) if as_json else f"Deleted session {id}.")


def _with_session(id: str, principal: Principal, action: Callable[[Session], Awaitable[T]]) -> T:
    async def act(client: Client) -> T:
        session = client.session(id=id, principal=principal)
        await session.info()  # To the library an unknown session is an empty one. Here it is a slip.
        return await action(session)

    return with_client(act)
