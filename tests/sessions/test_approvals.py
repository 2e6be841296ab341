import asyncio

import pytest
from support.agents import script
from support.kit import results_of, until, until_status

from perdure import (
    Agent,
    AlreadyDecidedError,
    Approval,
    ApprovalEvent,
    InvalidInputError,
    NotAllowedError,
    NotFoundError,
    Principal,
    ToolCall,
    tool,
)
from perdure.link import Link
from perdure.testing import ScriptedModel


def refunds(ran, policy, *orders, **settings):
    @tool(needs_approval=policy)
    def refund(order: int):
        ran.append(order)
        return "refunded"

    calls = [ToolCall(f"c{order}", "refund", {"order": order}) for order in orders]
    return Agent(model=ScriptedModel([calls, "Done.", "Next."]), tools=[refund], **settings)


async def waiting(session, count=1):
    async def enough():
        return len(found := await session.approvals()) == count and found

    return await until(enough)


async def test_approve_edit_and_deny_in_reverse_while_the_other_call_goes_ahead(serve, temporal):
    ran = []
    client = await serve(
        refunds(ran, lambda arguments, ctx: arguments["order"] < 4 and ctx.call_id, 1, 2, 3, 4)
    )
    session = client.session("agent")
    turn, queued = await session.send("Refund."), await session.send("And then?")
    await waiting(session, 3)
    handle = temporal.get_workflow_handle(session.workflow_id)

    async def holds_no_worker():
        return not (await handle.describe()).raw_description.pending_activities

    await until(lambda: ran == [4])
    await until(holds_no_worker)
    assert (
        await session.status() == await handle.query("status") == "waiting_approval"
        and await queued.status() == "queued"
    )
    for bad in ({"order": "many"}, {"order": 1, "extra": 1}, {"order": object()}):
        with pytest.raises(InvalidInputError, match="still waits"):
            await session.approve("c2", arguments=bad)
    with pytest.raises(NotFoundError):
        await session.approve("c4")
    await session.deny("c3", reason="Too old.")
    await session.approve("c2", arguments={"order": 20})
    await until(lambda: ran == [4, 20])
    await session.approve("c1")
    await turn.result()
    one, two, three, _ = results_of(await session.memory())
    assert ran == [4, 20, 1] and one.content == "refunded" and '{"order": 20}' in two.content
    assert three.error_kind == "denied" and "Too old." in three.content
    assert (await queued.result()).output == "Next."


async def test_of_two_decisions_the_first_wins_also_across_continue_as_new(serve):
    ran = []
    session = (await serve(refunds(ran, True, 1), max_history_events=10)).session("agent")
    turn = await session.send("Refund.")
    await waiting(session)
    outcomes = await asyncio.gather(session.approve("c1"), session.approve("c1"), return_exceptions=True)
    assert sorted(type(outcome).__name__ for outcome in outcomes) == [
        "AlreadyDecidedError",
        "ApprovalRequest",
    ]
    await turn.result()
    await session.run("More.")
    with pytest.raises(AlreadyDecidedError, match="settled: approved"):
        await session.deny("c1")
    assert ran == [1]


async def test_with_a_role_only_its_holder_in_the_tenant_decides_and_sees_no_conversation(serve):
    ran, owner, manager = [], Principal("acme", "u1"), Principal("acme", "m1", roles=["manager"])
    client = await serve(refunds(ran, Approval(role="manager"), 1))
    session = client.session("agent", "s", principal=owner)
    turn = await session.send("Private words.")
    (request,) = await waiting(session)
    with pytest.raises(NotAllowedError, match="'manager'"):
        await session.approve("c1")
    for stranger in (None, Principal("acme", "u2"), Principal("other", "m1", roles=["manager"])):
        assert not await client.approvals(principal=stranger)
        with pytest.raises(NotFoundError):
            await client.approve(request.id, principal=stranger)
    assert (
        await client.approvals(principal=manager) == [request] and "Private" not in request.model_dump_json()
    )
    as_manager = client.session("agent", request.session_id, principal=manager)
    assert not (await as_manager.memory()).steps
    await as_manager.approve(request.call_id)
    await turn.result()
    record = await client.approval(request.id, principal=owner)
    assert (ran, record.status, record.decided_by) == (
        [1],
        "approved",
        manager,
    ) and record.decided_at > record.requested_at


async def test_a_role_holders_own_session_is_not_mixed_with_another_users_of_the_same_id(serve):
    client = await serve(refunds([], Approval(role="manager"), 1))
    users = Principal("acme", "u1"), Principal("acme", "m1", roles=["manager"])
    for user in users:
        await client.session("agent", "main", principal=user).send("Refund.")
        (request,) = await waiting(client.session("agent", "main", principal=user))
        assert request.user_id == user.user_id
    await client.session("agent", "main", principal=users[1]).approve("c1")
    assert [request.user_id for request in await client.approvals(principal=users[1])] == ["u1"]


async def test_expiry_denies(serve):
    ran = []
    session = (await serve(refunds(ran, Approval(expires=0.2), 1))).session("agent")
    events = [event async for event in session.stream("Refund.")]
    assert [event.request.status for event in events if isinstance(event, ApprovalEvent)] == [
        "pending",
        "expired",
    ]
    with pytest.raises(AlreadyDecidedError, match="expired"):
        await session.approve("c1")
    assert not ran and results_of(await session.memory())[0].error_kind == "denied"


async def test_an_interrupt_withdraws_the_request_and_a_resume_asks_again(serve, monkeypatch):
    ran = []
    session = (await serve(refunds(ran, True, 1))).session("agent")
    turn = await session.send("Refund.")
    await waiting(session)
    await session.interrupt()
    assert (await turn.result()).status == "interrupted" and not await session.approvals()
    with pytest.raises(AlreadyDecidedError, match="withdrawn"):
        await session.approve("c1")
    await session.resume()
    await waiting(session)

    async def lose(*_):
        pass

    with monkeypatch.context() as patch:  # The approver dies before its signal.
        patch.setattr(Link, "nudge", lose)
        await session.approve("c1")
    assert (await turn.result()).status == "completed" and ran == [1]


async def test_a_predicate_that_raises_keeps_the_call_from_running(serve):
    ran = []
    session = (await serve(refunds(ran, lambda arguments: arguments["typo"], 1))).session("agent")
    await session.run("Refund.")
    assert not ran and results_of(await session.memory())[0].error_kind == "execution"


async def test_the_inbox_is_paged_across_sessions(serve):
    client = await serve(refunds([], True, 1))
    for name in "abc":
        await client.session("agent", name).send("Refund.")
        await waiting(client.session("agent", name))
    first = await client.approvals(limit=2)
    assert [request.session_id for request in first + await client.approvals(after=first.next)] == list("abc")
    await client.session("agent", "b").delete()
    assert len(await client.approvals()) == 2


async def test_a_waiting_call_survives_a_deploy_of_a_new_prompt_policy_and_tool_set(client, spawn, effects):
    old, session = await spawn("support.agents:shop"), client.session("shop")
    turn = await session.send(script([["refund", {"label": "a"}], ["retired", {"label": "b"}]], "$system"))
    requests = await waiting(session, 2)
    old.kill()
    await spawn("support.agents:shop", VERSION="2")
    for request in requests:
        await session.approve(request.call_id)
    assert (await turn.result()).output == "version 2" and effects.lines() == ["a"]
    assert [result.error_kind for result in results_of(await session.memory())] == [None, "unknown_tool"]


async def test_a_sub_agent_mails_once_though_its_approval_comes_from_the_parent_after_a_restart(
    client, spawn, effects
):
    old, session = await spawn("support.agents:shop"), client.session("shop")
    task = script([["act", {"label": "mail"}]], [["refund", {"label": "refund"}]], "Helped.")
    turn = await session.send(script([["helper", {"task": task}]], "Done."))
    (request,) = await waiting(session)
    await until_status(session, "waiting_approval")
    old.kill()
    await spawn("support.agents:shop")
    await session.approve(request.call_id)
    await turn.result()
    assert request.agent_name == "helper" and effects.lines() == ["mail", "refund"]
