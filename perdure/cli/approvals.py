"""`perdure approvals`."""

import json
from functools import partial
from typing import Annotated

import typer
from rich.table import Column

from perdure.approvals import ApprovalRequest
from perdure.cli.common import (
    Json,
    Roles,
    Tenant,
    User,
    json_line,
    one_line,
    pages,
    parse_arguments,
    tell,
    with_client,
)
from perdure.cli.screen import Screen, local_time
from perdure.client import Client
from perdure.errors import InvalidInputError
from perdure.principal import Principal

app = typer.Typer(invoke_without_command=True)

Id = Annotated[str, typer.Argument(help="The request's id, from `perdure approvals`.")]


@app.callback()
def inbox(
    context: typer.Context,
    tenant: Tenant = None,
    user: User = None,
    roles: Roles = None,
    as_json: Json = False,
) -> None:
    """List the tool calls that wait for a decision, or decide one."""
    if command := context.invoked_subcommand:
        if tenant or user or roles or as_json:
            raise InvalidInputError(f"Put the options after `{command} ID`.")
        return
    principal = Principal(tenant, user, roles or ())

    async def fetch(client: Client) -> list[ApprovalRequest]:
        return [request async for request in pages(partial(client.approvals, principal=principal))]

    waiting = with_client(fetch)
    if as_json:
        print(json_line(waiting))
    elif not waiting:
        tell("No call waits for this principal. --tenant, --user and --role choose another.")
    else:
        Screen().table(
            [Column("ID", no_wrap=True), "Call", "Session", "Role", "Expires"],
            ((r.id, call_in(r), r.session_id, r.role or "", local_time(r.expires_at)) for r in waiting),
        )


@app.command()
def approve(
    id: Id,
    arguments: Annotated[str | None, typer.Option(help="A JSON object to run the call with instead.")] = None,
    tenant: Tenant = None,
    user: User = None,
    roles: Roles = None,
    as_json: Json = False,
) -> None:
    """Let a call run."""
    principal = Principal(tenant, user, roles or ())
    edited = None if arguments is None else parse_arguments(arguments)
    _report(with_client(lambda client: client.approve(id, principal=principal, arguments=edited)), as_json)


@app.command()
def deny(
    id: Id,
    reason: Annotated[str | None, typer.Option(help="The model sees it.")] = None,
    tenant: Tenant = None,
    user: User = None,
    roles: Roles = None,
    as_json: Json = False,
) -> None:
    """Refuse a call. The turn goes on without it."""
    principal = Principal(tenant, user, roles or ())
    _report(with_client(lambda client: client.deny(id, principal=principal, reason=reason)), as_json)


def call_in(request: ApprovalRequest) -> str:
    """Never shortened: a person decides on it."""
    arguments = request.arguments if request.edited_arguments is None else request.edited_arguments
    return f"{request.tool_name}({json.dumps(arguments, ensure_ascii=False)})"


def _report(request: ApprovalRequest, as_json: bool) -> None:
    sentence = f"{request.status.capitalize()} {call_in(request)} in session {request.session_id}."
    print(json_line(request) if as_json else one_line(sentence))
