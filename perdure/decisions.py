"""Approving and denying calls."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from perdure.approvals import ApprovalRequest
from perdure.errors import InvalidInputError, ToolCallError
from perdure.inputs import checked_text
from perdure.link import Link
from perdure.model import MAX_NESTING, nests_too_deep
from perdure.principal import Principal, checked_id
from perdure.schemas import validate_against
from perdure.store import approvals


async def decide(
    link: Link,
    principal: Principal,
    request_id: str,
    *,
    approve: bool,
    arguments: Mapping[str, Any] | None = None,
    reason: str | None = None,
) -> ApprovalRequest:
    uid, request = await approvals.find(link.store.db, principal, checked_id("request id", request_id))
    approvals.check_open_to(request, principal)
    change = partial(
        approvals.decide,
        request_id=request_id,
        principal=principal,
        approve=approve,
        arguments=None if arguments is None else _checked_edit(request, arguments),
        reason=reason and checked_text("reason", reason),
    )
    decided, ledger = await link.store.change(uid, change)
    await link.nudge(ledger.root, "decide", request.call_id)
    return decided


def _checked_edit(request: ApprovalRequest, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Against the schema, so that a slip leaves the request open. The tool's own validators run later."""
    try:
        if nests_too_deep(dict(arguments)):
            raise ValueError(f"they nest deeper than {MAX_NESTING} levels")
        text = json.dumps(dict(arguments), allow_nan=False, ensure_ascii=False)
        return validate_against(request.tool_name, request.parameters, json.loads(checked_text("edit", text)))
    except (TypeError, ValueError, ToolCallError) as error:
        raise InvalidInputError(
            f"The edited arguments are refused, and the call still waits. {error}"
        ) from None
