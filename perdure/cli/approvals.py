"""`perdure approvals`, and how the other commands speak of a request."""

import json
import shlex
from enum import StrEnum
from functools import partial
from itertools import chain
from typing import Annotated, Any

import typer
from pydantic_core import from_json
from rich.table import Column

from perdure.approvals import ApprovalRequest
from perdure.cli.connecting import Json, Roles, Tenant, User, pages, with_client
from perdure.cli.output import json_line, one_line, tell
from perdure.cli.screen import Screen, local_time
from perdure.client import Client
from perdure.errors import InvalidInputError
from perdure.principal import Principal


class Action(StrEnum):
    LIST = "list"
    APPROVE = "approve"
    DENY = "deny"


def approvals(
    action: Annotated[Action, typer.Argument(help="After a denial, the turn goes on.")] = Action.LIST,
    id: Annotated[str | None, typer.Argument(help="The request to decide, from the list.")] = None,
    arguments: Annotated[
        str | None, typer.Option(help="With approve: a JSON object to run the call with instead.")
    ] = None,
    reason: Annotated[str | None, typer.Option(help="With deny: what the model is told.")] = None,
    tenant: Tenant = None,
    user: User = None,
    roles: Roles = None,
    as_json: Json = False,
) -> None:
    """List the tool calls that wait for a decision, or decide one."""
    if arguments is not None and action != Action.APPROVE:
        raise typer.BadParameter("--arguments goes with `approve ID`.")
    if reason is not None and action != Action.DENY:
        raise typer.BadParameter("--reason goes with `deny ID`.")
    principal = Principal(tenant, user, roles or ())
    match action, id:
        case Action.LIST, None:
            _show_inbox(with_client(lambda client: inbox(client, principal)), as_json)
        case Action.APPROVE, str(id):
            edited = None if arguments is None else parse_arguments(arguments)
            approve = partial(Client.approve, id=id, principal=principal, arguments=edited)
            _show_decision(with_client(approve), as_json)
        case Action.DENY, str(id):
            deny = partial(Client.deny, id=id, principal=principal, reason=reason)
            _show_decision(with_client(deny), as_json)
        case _:
            raise typer.BadParameter("Write `list`, `approve ID` or `deny ID`.")


async def inbox(client: Client, principal: Principal) -> list[ApprovalRequest]:
    return [request async for request in pages(partial(client.approvals, principal=principal))]


def parse_arguments(text: str) -> dict[str, Any]:
    try:
        arguments = from_json(text.encode(errors="surrogateescape"), allow_inf_nan=False)
    except ValueError as error:
        raise InvalidInputError(f"The arguments are not JSON: {error}.") from None
    if not isinstance(arguments, dict):
        raise InvalidInputError('The arguments must be a JSON object, such as {"order": 7}.')
    return arguments


def call_in(request: ApprovalRequest) -> str:
    """Never shortened: a person decides on it."""
    arguments = request.arguments if request.edited_arguments is None else request.edited_arguments
    return f"{request.tool_name}({json.dumps(arguments, ensure_ascii=False)})"


def command_to_approve(request: ApprovalRequest, owner: Principal) -> str:
    who = {"--role": request.role} if request.role else {"--user": owner.user_id}
    options = [(name, value) for name, value in {"--tenant": owner.tenant_id, **who}.items() if value]
    return shlex.join(["perdure", "approvals", "approve", request.id, *chain(*options)])


def _show_inbox(waiting: list[ApprovalRequest], as_json: bool) -> None:
    if as_json:
        print(json_line(waiting))
    elif not waiting:
        tell("No call waits for this principal. --tenant, --user and --role choose another.")
    else:
        Screen().table(
            [Column("ID", no_wrap=True), "Call", "Session", "Role", "Expires"],
            ((r.id, call_in(r), r.session_id, r.role or "", local_time(r.expires_at)) for r in waiting),
        )


def _show_decision(request: ApprovalRequest, as_json: bool) -> None:
    sentence = f"{request.status.capitalize()} {call_in(request)} in session {request.session_id}."
    print(json_line(request) if as_json else one_line(sentence))
