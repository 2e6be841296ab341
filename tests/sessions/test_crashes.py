"""Real worker processes, really killed."""

import asyncio
import signal

import pytest
from support.agents import script, shop
from support.kit import history_of, next_event, results_of, shown, stored, until, until_status
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

from perdure import TextDelta, ToolResultEvent, Worker
from perdure.link import Link

SHOP = "support.agents:shop"


async def test_kill_after_a_refund_commits_gives_one_refund_though_the_model_asks_again(
    client, spawn, effects
):
    worker, session = await spawn(SHOP), client.session("shop")
    refund = [["retried", {"label": "refund", "gate": "never"}]]
    turn = await session.send(script(refund, refund, "Please check."))
    await effects.seen("refund")
    worker.kill()
    await spawn(SHOP)
    assert (await turn.result()).output == "Please check."
    assert effects.lines() == ["refund"]
    assert [result.error_kind for result in results_of(await session.memory())] == [
        "outcome_unknown",
        "not_run",
    ]


async def test_tools_that_finish_in_reverse_keep_their_results_through_a_kill(client, spawn, effects):
    worker, session = await spawn(SHOP), client.session("shop")
    calls = [["act", {"label": label, "gate": label}] for label in "abc"]
    turn = await session.send(script([*calls, ["safe", {"gate": "safe"}]], "Done."))
    await until(lambda: len(effects.lines()) == 4)
    events = turn.events()
    for label in "cb":
        effects.open(label)
        assert (await next_event(events, ToolResultEvent)).result.content == f"did {label}"
    worker.kill()
    worker.wait()
    effects.open("safe")
    await spawn(SHOP)
    await turn.result()
    results = results_of(await session.memory())
    assert [result.error_kind or result.content for result in results] == [
        "outcome_unknown",
        "did b",
        "did c",
        "done",
    ]
    a, first, second, b, c = sorted(effects.lines())
    assert (a, b, c) == ("a", "b", "c") and second == first.replace("attempt 1", "attempt 2")


async def test_a_frozen_model_attempt_cannot_add_text_once_it_is_replaced(client, spawn, effects):
    zombie, session = await spawn(SHOP), client.session("shop")
    turn = await session.send(script("Begun |go|and ended."))
    await next_event(turn.events(), TextDelta)
    await freeze(zombie, client)
    effects.open("go")
    await spawn(SHOP)
    await turn.result()
    zombie.send_signal(signal.SIGCONT)
    await session.run(script("Next."))
    events = [event async for event in session.events(follow=False)]
    assert "step_reset" in [event.type for event in events]
    assert shown(events) == stored(await session.memory()) == ["Begun and ended.", "Next."]


async def freeze(process, client):
    """Stop the process at a moment when it holds no lock on the store."""
    probe = client.session("shop", "probe")
    while True:
        process.send_signal(signal.SIGSTOP)
        try:
            return await asyncio.wait_for(probe.remove_tools("act"), 2)
        except TimeoutError:
            process.send_signal(signal.SIGCONT)
            await probe.remove_tools("act")


async def test_a_result_that_comes_after_its_call_was_given_up_is_kept_for_operators(client, spawn, effects):
    frozen, session = await spawn(SHOP), client.session("shop")
    turn = await session.send(script([["act", {"label": "a", "gate": "go"}]], "Done."))
    await effects.seen("a")
    await freeze(frozen, client)
    await spawn(SHOP)
    await turn.result()
    effects.open("go")
    frozen.send_signal(signal.SIGCONT)
    (late,) = await until(lambda: client._link.store.db.all("SELECT body FROM entries WHERE kind = 'late'"))
    assert "did a" in late[0] and effects.lines() == ["a"]
    assert [result.error_kind for result in results_of(await session.memory())] == ["outcome_unknown"]


@pytest.mark.parametrize("tool", ["act", "block"])
async def test_a_tool_that_outlasts_the_heartbeat_and_the_lease_through_sigterm_runs_once_and_is_kept(
    client, spawn, effects, tool
):
    old, session = await spawn(SHOP, WORKER_OPTIONS='{"drain_seconds": 100}'), client.session("shop")
    turn = await session.send(script([[tool, {"label": "a", "gate": "go"}]], "Done."))
    await effects.seen("a")
    old.terminate()
    await spawn(SHOP)
    handle = client.temporal.get_workflow_handle(session.workflow_id)

    async def beat():
        return (await client._link.store.db.one("SELECT beat FROM calls"))[0]

    async def retried():
        return any(a.attempt > 1 for a in (await handle.describe()).raw_description.pending_activities)

    if tool == "block":  # It stops the heartbeats, so Temporal gives the call to the new worker too.
        await until(retried)
    goal = await beat() + 9  # A lease and a half.

    async def outlasted():
        return await beat() >= goal

    await until(outlasted)
    effects.open("go")
    await turn.result()
    assert effects.lines() == ["a"] and results_of(await session.memory())[0].content == "did a"
    await until(lambda: old.poll() is not None)
    assert old.returncode == 0


async def test_a_rolling_restart_by_sigterm_gives_no_unknown_outcome(client, spawn, effects):
    worker, steps = await spawn(SHOP), range(3)
    sessions = [client.session("shop", str(number)) for number in range(4)]
    plans = [[[["act", {"label": f"{s.id}-{step}", "gate": f"g{step}"}]] for step in steps] for s in sessions]
    turns = [
        await session.send(script(*plan, "Done.")) for session, plan in zip(sessions, plans, strict=True)
    ]
    for step in steps:
        await until(lambda step=step: len(effects.lines()) == 4 * (step + 1))
        worker.terminate()
        worker = await spawn(SHOP)
        effects.open(f"g{step}")
    for session, turn in zip(sessions, turns, strict=True):
        await turn.result()
        assert [r.content for r in results_of(await session.memory())] == [
            f"did {session.id}-{n}" for n in steps
        ]
    assert len(effects.lines()) == 12


async def test_a_message_whose_sender_died_before_its_signal_is_answered(client, spawn, monkeypatch):
    async def die(*_):
        raise asyncio.CancelledError

    await spawn(SHOP)
    session = client.session("shop")
    with monkeypatch.context() as patch:
        patch.setattr(Link, "signal", die)
        await asyncio.gather(session.send(script("Heard."), id="m"), return_exceptions=True)
    assert (await session.turn("m").result()).output == "Heard."


async def test_terminating_the_workflow_leaves_the_turn_interrupted_and_loses_nothing(client, spawn, effects):
    await spawn(SHOP)
    session = client.session("shop")
    turn = await session.send(script([["act", {"label": "a"}]], "Begun |go|and ended."))
    await next_event(turn.events(), TextDelta)
    await client.temporal.get_workflow_handle(session.workflow_id).terminate()
    assert (await turn.result()).status == "interrupted"
    effects.open("go")
    assert (await (await session.resume()).result()).output == "Begun and ended."
    assert effects.lines() == ["a"]


async def test_a_message_right_after_a_termination_ends_the_old_turn_and_starts_its_own(client, spawn):
    await spawn(SHOP)
    session = client.session("shop")
    turn = await session.send(script("Begun |never|"))
    await next_event(turn.events(), TextDelta)
    await client.temporal.get_workflow_handle(session.workflow_id).terminate()
    assert (await session.run(script("Next."))).output == "Next."
    assert (await turn.result()).status == "interrupted"


async def reset(temporal, session, task):
    """Take the workflow back to its workflow task of that number."""
    history = await history_of(temporal, session.workflow_id)
    tasks = [
        event.event_id for event in history if event.HasField("workflow_task_completed_event_attributes")
    ]
    await temporal.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace=temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=session.workflow_id),
            workflow_task_finish_event_id=tasks[task],
            request_id=f"reset-{task}",
        )
    )


async def test_a_workflow_reset_repeats_no_call(client, spawn, effects):
    await spawn(SHOP)
    session = client.session("shop")
    turn = await session.send(
        script([["act", {"label": "a"}]], [["act", {"label": "b", "gate": "go"}]], "Done.")
    )
    await effects.seen("b")
    for task in (1, 0):
        await reset(client.temporal, session, task)
        await client.temporal.get_workflow_handle(session.workflow_id).query("status")
    effects.open("go")
    assert (await turn.result()).output == "Done."
    await until_status(session, "idle")
    assert effects.lines() == ["a", "b"]


async def test_a_decision_reaches_a_sub_agent_that_a_reset_left_behind(
    client, temporal, store_url, effects, monkeypatch
):
    monkeypatch.setenv("EFFECTS", str(effects.folder))
    session, task = client.session("shop"), script([["refund", {"label": "refund"}]], "Refunded.")

    async def child_waits():
        history = await history_of(temporal, session.workflow_id)
        ids = [
            e.child_workflow_execution_started_event_attributes.workflow_execution.workflow_id
            for e in history
        ]
        child = next(filter(None, ids), None)
        return child and await temporal.get_workflow_handle(child).query("status") == "waiting_approval"

    async with Worker(shop, temporal=temporal, store=store_url):
        turn = await session.send(script([["helper", {"task": task}]], "Done."))
        await until(child_waits)
    (request,) = await session.approvals()
    await session.approve(request.call_id)
    await reset(temporal, session, 0)
    async with Worker(shop, temporal=temporal, store=store_url):
        assert (await turn.result()).output == "Done."
    assert effects.lines() == ["refund"]
