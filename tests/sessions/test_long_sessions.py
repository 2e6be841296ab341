import asyncio
import random

from support.kit import call, history_of, shown, stored, until
from temporalio.client import WorkflowExecutionStatus

from perdure import Agent, Delta, ModelServerError, RetryPolicy, StepReset, TextDelta, TurnBudget
from perdure.testing import ScriptedModel


async def until_completed(temporal, session):
    async def completed():
        found = await temporal.get_workflow_handle(session.workflow_id).describe()
        return found.status == WorkflowExecutionStatus.COMPLETED

    await until(completed)


class HundredCalls:
    async def stream(self, messages, tools=()):
        assert len(messages[0].content) == 800_000
        if (done := len(messages) // 2) == 100:
            yield Delta("Done.")
        else:
            async for delta in ScriptedModel(lambda _: call("page", n=done)).stream([]):
                yield delta


async def test_800_kb_and_100_calls_of_2_kb_leave_a_flat_history_under_1_mb(serve, temporal):
    async def page(n: int):
        return "é" * 1024

    budget = TurnBudget(max_steps=None, max_tool_calls=None)
    session = (await serve(Agent(model=HundredCalls(), tools=[page], budget=budget))).session("agent")
    assert (await session.run("x" * 800_000)).output == "Done."
    sizes, run_id = [], None
    while run_id != "":  # Back through each continue-as-new.
        events = (
            await temporal.get_workflow_handle(session.workflow_id, run_id=run_id).fetch_history()
        ).events
        sizes[:0] = [event.ByteSize() for event in events]
        run_id = events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    assert len(sizes) > 1000 and sum(sizes) < 1_000_000
    assert sum(sizes[-300:]) < 1.2 * sum(sizes[20:320])


async def test_numbered_messages_are_answered_once_and_in_order_across_new_runs(serve, temporal):
    def reply(messages):
        return (
            messages[-1].content if messages[-1].role == "tool" else call("echo", text=messages[-1].content)
        )

    async def echo(text: str):
        return text

    client = await serve(
        Agent(model=ScriptedModel(reply), tools=[echo]), max_history_events=20, idle_seconds=0.02
    )
    session, rng, turns = client.session("agent"), random.Random(1), []
    for number in range(24):
        turns.append(await session.send(str(number), id=f"m{number}"))
        await session.send(str(number), id=f"m{number}")
        if number % 8 == 7:
            await until_completed(temporal, session)
        elif number > 8:  # Land messages just as the run goes idle.
            await turns[-1].result()
            await asyncio.sleep(rng.uniform(0, 0.08))
    numbers = [str(number) for number in range(24)]
    assert [(await turn.result()).output for turn in turns] == numbers == stored(await session.memory())

    async def both_kinds_of_run():
        statuses = {run.status async for run in temporal.list_workflows()}
        return statuses == {WorkflowExecutionStatus.CONTINUED_AS_NEW, WorkflowExecutionStatus.COMPLETED}

    await until(both_kinds_of_run)


async def test_1000_deltas_fold_to_the_stored_text_from_any_cursor_also_once_pruned(serve, temporal):
    words = [f"{number} " for number in range(1000)]

    async def burst(pieces, *end):
        for index, piece in enumerate(pieces):
            yield piece
            await asyncio.sleep(0.003 if index % 20 == 0 else 0)
        for piece in end:
            yield piece

    script = [
        burst(words[:99], ModelServerError()),
        burst(words[:200], call("noop"), call("noop")),
        burst(words),
    ]
    agent = Agent(model=ScriptedModel(script), tools=[noop], retry=RetryPolicy(base_delay=0.01))
    session, rng = (await serve(agent, idle_seconds=0.5)).session("agent"), random.Random(2)
    await session.send("Count.")
    seen = []
    while not seen or seen[-1].type != "final":
        left = rng.randint(1, 4)
        async for event in session.events(after=seen[-1].cursor if seen else None):
            seen.append(event)
            if not (left := left - 1) or event.type == "final":
                break
    truth = stored(await session.memory())
    assert shown(seen) == truth == ["".join(words[:200]), "".join(words)]

    await until_completed(temporal, session)
    replay = [event async for event in session.events(follow=False)]
    assert sum(isinstance(event, TextDelta) for event in replay) == 2 < len(seen)

    def others(events):
        return [event for event in events if not isinstance(event, TextDelta | StepReset)]

    for view in (seen, replay):
        for index, event in enumerate(view, 1):
            whole = view[:index] + [e async for e in session.events(after=event.cursor, follow=False)]
            assert shown(whole) == truth and others(whole) == others(seen)


def noop():
    pass


async def test_a_memorys_cursor_leads_into_the_reply_under_way_and_viewers_cost_no_history(serve, temporal):
    go = asyncio.Event()

    async def slow():
        yield "Begun "
        await go.wait()
        yield "and ended."

    session = (
        await serve(Agent(model=ScriptedModel([["Hm.", call("noop")], slow()]), tools=[noop]))
    ).session("agent")
    early = asyncio.create_task(anext(session.events()))
    async for event in session.stream("Go.", id="t"):
        if getattr(event, "text", "") == "Begun ":
            break
    assert (await early).type == "turn_started"
    before, memory = len(await history_of(temporal, session.workflow_id)), await session.memory()
    viewers = [session.turn("t").events(after=memory.cursor) for _ in range(20)]
    firsts = [await anext(viewer) for viewer in viewers]
    assert len(await history_of(temporal, session.workflow_id)) == before
    go.set()
    for first, viewer in zip(firsts, viewers, strict=True):
        assert stored(memory) + shown([first, *[event async for event in viewer]]) == [
            "Hm.",
            "Begun and ended.",
        ]


async def test_runs_rest_for_less_time_when_many_wake(serve, temporal, monkeypatch):
    monkeypatch.setattr("perdure.activities.runtime.RESTING_RUNS", 3)
    client = await serve(Agent(model=ScriptedModel(["Hi."])), idle_seconds=3600)
    sessions = [client.session("agent") for _ in range(3)]
    for session in sessions:
        await session.run("Hello.")
    first, _, last = (temporal.get_workflow_handle(session.workflow_id) for session in sessions)
    await last.result()
    assert (await first.describe()).close_time is None
