import asyncio

import pytest
from support.kit import call, history_of, results_of, shown, stored, until

from perdure import Agent, BudgetExceededError, ChatMessage, ModelAuthError, TurnBudget, Usage, tool
from perdure.testing import ScriptedModel


def parent_of(*helpers, **settings):
    script = [[call(helper.name, task="Find it.") for helper in helpers], "Done."]
    return Agent(model=ScriptedModel(script), tools=[helper.as_tool() for helper in helpers], **settings)


async def test_a_sub_agent_is_a_child_workflow_with_its_own_transcript_whose_calls_show_in_the_parent(
    serve, temporal
):
    model = ScriptedModel([["Looking.", call("look")], ChatMessage("assistant", "Found.", usage=Usage(3, 4))])
    client = await serve(parent_of(Agent("finder", model=model, tools=[tool(lambda: "here", name="look")])))
    session = client.session("agent")
    events = [event async for event in session.stream("Go.")]
    (result,) = results_of(memory := await session.memory())
    assert result.content == "Found." and [m.content for m in model.calls[0].messages] == ["Find it."]
    relayed = [
        (event.type, event.agent_name) for event in events if event.parent_call_id == result.tool_call_id
    ]
    assert relayed == [("tool_call", "finder"), ("tool_result", "finder")]
    assert shown(events) == stored(memory) and events[-1].usage == Usage(3, 4)
    history = await history_of(temporal, session.workflow_id)
    assert sum(event.HasField("child_workflow_execution_started_event_attributes") for event in history) == 1
    assert len(await client.sessions()) == 1
    assert stored(await session.memory(result.tool_call_id)) == ["Looking.", "Found."]
    await session.delete()
    assert not await client._link.store.db.all("SELECT 1 FROM entries")


async def test_sub_agents_that_overspend_cannot_pass_the_parents_budget(serve):
    ran = []
    spend = tool(lambda: ran.append(1), name="spend")
    greedy = [
        Agent(
            name,
            model=ScriptedModel(lambda _: call("spend")),
            tools=[spend],
            budget=TurnBudget(max_tool_calls=99),
        )
        for name in "ab"
    ]
    session = (await serve(parent_of(*greedy, budget=TurnBudget(max_tool_calls=7)))).session("agent")
    with pytest.raises(BudgetExceededError, match="max_tool_calls=7"):
        await session.run("Go.")
    assert len(ran) in (4, 5)  # The other agent's last call may not have begun.


async def test_a_spent_budget_withdraws_the_approvals_that_the_turn_waits_for(serve):
    asked, pay = asyncio.Event(), tool(lambda: "paid", name="pay", needs_approval=True)

    async def overspend(_):
        await asked.wait()
        return [call("nothing") for _ in range(9)]

    helpers = [
        Agent("greedy", model=ScriptedModel(overspend)),
        Agent("payer", model=ScriptedModel([call("pay")]), tools=[pay]),
    ]
    model = ScriptedModel([[call("pay"), *(call(helper.name, task="Go.") for helper in helpers)]])
    agent = Agent(
        model=model, tools=[pay, *(h.as_tool() for h in helpers)], budget=TurnBudget(max_tool_calls=5)
    )
    session = (await serve(agent)).session("agent")
    turn = await session.send("Go.")

    async def both_wait():
        return len(await session.approvals()) == 2

    await until(both_wait)
    asked.set()
    with pytest.raises(BudgetExceededError):
        await turn.result()
    assert not await session.approvals() and results_of(await session.memory())[0].error_kind == "not_run"


async def test_a_sub_agents_failure_or_own_budget_is_only_an_error_to_the_parent(serve):
    broken = Agent("broken", model=ScriptedModel([ModelAuthError("bad key")]))
    thrifty = Agent(
        "thrifty", model=ScriptedModel(lambda _: call("nothing")), budget=TurnBudget(max_tool_calls=1)
    )
    session = (await serve(parent_of(broken, thrifty))).session("agent")
    assert (await session.run("Go.")).output == "Done."
    first, second = results_of(await session.memory())
    assert (
        "bad key" in first.content
        and "max_tool_calls=1" in second.content
        and first.is_error
        and second.is_error
    )


async def test_a_parent_that_redacts_errors_redacts_those_of_its_sub_agents(serve):
    broken = Agent("broken", model=ScriptedModel([ModelAuthError("bad key")]))
    result = await (await serve(parent_of(broken, redact_errors=True))).session("agent").run("Go.")
    assert result.messages[2].content == "The agent failed. ModelAuthError"


@pytest.mark.parametrize("then", ["resume", "send"])
async def test_an_interrupt_reaches_a_sub_agent(serve, then):
    ran, closed = [], asyncio.Event()

    async def stall():
        try:
            ran.append("stall")
            yield "Thinking"
            await asyncio.Event().wait()
        finally:
            closed.set()

    model = ScriptedModel([call("mail"), stall(), "Mailed."])
    helper = Agent("helper", model=model, tools=[tool(lambda: ran.append("mail"), name="mail")])
    session = (await serve(parent_of(helper))).session("agent")
    turn = await session.send("Go.")
    await until(lambda: len(ran) == 2)
    await session.interrupt()
    assert (await turn.result()).status == "interrupted"
    await closed.wait()
    await (await (session.resume() if then == "resume" else session.send("Never mind."))).result()
    (result,) = results_of(await session.memory())
    assert ran == ["mail", "stall"] and (result.error_kind or result.content) == (
        "Mailed." if then == "resume" else "outcome_unknown"
    )


async def test_depth_is_bounded(serve):
    def reply(messages, tools):
        return (
            messages[-1].content
            if messages[-1].role == "tool" or not tools
            else call(tools[0].name, task="Deeper.")
        )

    agent = Agent("level", model=ScriptedModel(reply))
    for _ in range(7):
        agent = agent.replace(tools=[agent.as_tool()])
    assert "at most 5 deep" in (await (await serve(agent)).session("level").run("Go.")).output
