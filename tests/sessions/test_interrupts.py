import asyncio

import pytest
from support.kit import assert_well_formed, call, next_event, results_of, shown, stored, until, until_status

from perdure import (
    Agent,
    Client,
    ModelServerError,
    RetryPolicy,
    SessionBusyError,
    TextDelta,
    ToolResultEvent,
    tool,
)
from perdure.adapters import OpenAIChatModel
from perdure.testing import ScriptedModel


class Remote:
    """Interrupts and resumes as the Temporal CLI does: by signals with no argument."""

    def __init__(self, session, temporal):
        self.session, self.handle = session, temporal.get_workflow_handle(session.workflow_id)

    async def interrupt(self):
        await self.handle.signal("interrupt")

    async def resume(self):
        await self.handle.signal("resume")


@pytest.fixture(params=["sdk", "bare signal"])
def control(request, temporal):
    return lambda session: session if request.param == "sdk" else Remote(session, temporal)


class Gate:
    """A tool that waits to be let through."""

    def __init__(self, **options):
        self.began, self.open = [], asyncio.Event()
        self.tool = tool(self.wait, **options)

    async def wait(self, label: str):
        self.began.append(label)
        await self.open.wait()
        return label


async def test_text_shown_before_an_interrupt_stays_marked_and_resume_redoes_the_call(
    serve, control, temporal, store_url
):
    closed, words = asyncio.Event(), "".join(f"w{n} " for n in range(20))

    async def stall():
        try:
            yield words
            await asyncio.Event().wait()
        finally:
            closed.set()

    model = ScriptedModel([stall(), "Whole."])
    session = (await serve(Agent(model=model))).session("agent")
    turn = await session.send("Talk.")
    first = await next_event(turn.events(), TextDelta)
    await control(session).interrupt()
    result = await turn.result()
    assert (result.status, result.output) == ("interrupted", words)
    await closed.wait()
    async with await Client.connect(temporal, store=store_url) as other:
        cut = (await other.session("agent", session.id).memory()).steps[-1]
    assert cut.answer == words and cut.interrupted
    handle = temporal.get_workflow_handle(session.workflow_id)

    async def query_agrees():
        return await handle.query("status") == "interrupted"

    await until(query_agrees)
    await control(session).resume()
    await until_status(session, "idle")
    assert (await turn.result()).output == "Whole."
    assert [message.content for message in model.calls[1].messages] == ["Talk."]
    missed = [event async for event in turn.events(after=first.cursor)]
    assert missed[-1].status == "interrupted"
    assert shown([event async for event in turn.events(after=missed[-1].cursor)]) == ["Whole."]
    assert (
        shown([event async for event in session.events(follow=False)])
        == stored(await session.memory())
        == [words, "Whole."]
    )


async def test_the_stream_closes_even_if_the_interrupts_signal_is_lost(serve, monkeypatch):
    closed = asyncio.Event()

    async def stall():
        try:
            yield "Half"
            await asyncio.Event().wait()
        finally:
            closed.set()

    async def lose(*_):
        pass

    session = (await serve(Agent(model=ScriptedModel([stall()]), model_timeout=None))).session("agent")
    await next_event((await session.send("Talk.")).events(), TextDelta)
    monkeypatch.setattr("perdure.link.Link.nudge", lose)
    assert await session.interrupt()
    await until(closed.is_set)


async def test_an_interrupt_does_not_wait_for_a_retry(serve, control):
    model = ScriptedModel([["Half", ModelServerError("down")], "Fine."])
    retrying = asyncio.Event()

    async def note(*_):
        retrying.set()

    retry = RetryPolicy(base_delay=3600, max_delay=3600, on_retry=note)
    session = (await serve(Agent(model=model, retry=retry))).session("agent")
    turn = await session.send("Hi.")
    await retrying.wait()
    await control(session).interrupt()
    assert (await turn.result()).output == "Half"
    assert (await session.run("Try again.")).output == "Fine."
    assert [message.content for message in model.calls[1].messages] == ["Hi.", "Half", "Try again."]


@pytest.mark.parametrize(
    ("when", "kinds"),
    [("before", []), ("during", [None, "not_run"]), ("after", [None, None])],
)
async def test_after_an_interrupt_and_a_new_message_each_call_has_one_truthful_result(
    serve, model_server, when, kinds
):
    ran, reached, release = [], asyncio.Event(), asyncio.Event()

    async def pause(point):
        if point == when and not release.is_set():
            reached.set()
            await release.wait()

    async def work(text: str):
        ran.append(text)
        await pause("during")

    async def before_the_model(messages):
        await pause("after" if ran else "before")
        return messages

    model = OpenAIChatModel("any", base_url=model_server)
    agent = Agent(model=model, tools=[work], parallel_tools=False, context_manager=before_the_model)
    session = (await serve(agent)).session("agent")
    turn = await session.send("rounds=1 calls=2 tool=work")
    await reached.wait()
    await session.interrupt()
    release.set()
    assert (await turn.result()).status == "interrupted"
    assert (await session.run("words=1")).status == "completed"
    memory = await session.memory()
    assert_well_formed(memory.messages)
    assert [result.error_kind for result in results_of(memory)] == kinds
    assert len(ran) == kinds.count(None)


async def test_a_resume_while_a_tool_finishes_is_remembered_and_runs_only_the_rest(serve, control):
    gate = Gate(parallel_safe=False)
    model = ScriptedModel([[call("wait", label="a"), call("wait", label="b")], "Done."])
    session = (await serve(Agent(model=model, tools=[gate.tool]))).session("agent")
    await session.send("Go.", id="t")
    await until(lambda: gate.began)
    await control(session).interrupt()
    await control(session).resume()
    gate.open.set()
    await until_status(session, "idle")
    assert (await session.turn("t").result()).output == "Done." and gate.began == ["a", "b"]


async def test_the_handle_from_an_early_resume_skips_the_interrupted_ending(serve):
    gate = Gate()
    session = (
        await serve(Agent(model=ScriptedModel([call("wait", label="a"), "Done."]), tools=[gate.tool]))
    ).session("agent")
    events = session.stream("Go.")
    await anext(events)
    await until(lambda: gate.began)
    await session.interrupt()
    resumed = asyncio.create_task((await session.resume()).result())
    gate.open.set()
    assert [event async for event in events][-1].status == "interrupted"
    assert (await resumed).status == "completed"


async def test_a_cancellable_tool_is_cancelled_and_a_waiting_retry_is_left(serve, control):
    gate, failures = Gate(cancellable=True), []

    @tool(retry=RetryPolicy(base_delay=3600, max_delay=3600, on_retry=lambda *args: failures.append(args)))
    def flaky():
        if not failures:
            raise ConnectionError

    model = ScriptedModel([[call("wait", label="a"), call("flaky")], "Done."])
    session = (await serve(Agent(model=model, tools=[gate.tool, flaky]))).session("agent")
    turn = await session.send("Go.")
    await until(lambda: gate.began and failures)
    await control(session).interrupt()
    assert "cancelled" in (await next_event(turn.events(), ToolResultEvent)).result.content
    assert (await turn.result()).status == "interrupted"
    assert (await (await session.resume()).result()).output == "Done."
    assert gate.began == ["a"] and results_of(await session.memory())[1].error_kind is None


@pytest.mark.parametrize("release", ["resume", "send"])
async def test_an_interrupt_holds_the_queue(serve, control, release):
    started = asyncio.Event()

    async def reply(messages):
        if not started.is_set():
            started.set()
            await asyncio.Event().wait()
        return messages[-1].content

    session = (await serve(Agent(model=ScriptedModel(reply)))).session("agent")
    first, second = await session.send("one"), await session.send("two")
    await started.wait()
    with pytest.raises(SessionBusyError):
        await session.send("refused", if_busy="reject")
    await control(session).interrupt()
    assert (await first.result()).status == "interrupted"
    assert await session.status() == "interrupted" and len((await session.memory()).steps) == 1
    assert [step.task for step in await session.queued()] == ["two"]
    await (control(session).resume() if release == "resume" else session.send("three"))
    assert (await second.result()).output == "two"
    await until_status(session, "idle")
    assert stored(await session.memory()) == (["one", "two"] if release == "resume" else ["two", "three"])


async def test_an_interrupt_with_nothing_running_never_hits_a_later_turn(serve, control, temporal):
    session = (await serve(Agent(model=ScriptedModel(lambda _: "Fine.")))).session("agent")
    assert not await session.interrupt()
    for _ in range(8):
        assert (await session.run("Hi.")).status == "completed"
        await control(session).interrupt()


async def test_malformed_signals_harm_nothing(serve, temporal):
    gate = Gate()
    session = (
        await serve(Agent(model=ScriptedModel([call("wait", label="a"), "Done."]), tools=[gate.tool]))
    ).session("agent")
    turn = await session.send("Go.")
    await until(lambda: gate.began)
    handle = temporal.get_workflow_handle(session.workflow_id)
    for name in ("send", "interrupt", "resume", "decide", "unheard_of"):
        for args in (["junk"], [1, 2], [{"session": 5}], [b"\xff"], [[[]]], [{"session": "x", "ticket": 9}]):
            await handle.signal(name, args=args)
    assert await handle.query("status") == "running"
    gate.open.set()
    assert (await turn.result()).status == "completed"
