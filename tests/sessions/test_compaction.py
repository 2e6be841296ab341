import pytest
from support.kit import activity_names, assert_well_formed, call, history_of

from perdure import Agent, AgentGroup, ChatMessage, ModelContextLengthError, Usage
from perdure.adapters import OpenAIChatModel
from perdure.testing import ScriptedModel


def page(text: str = ""):
    return "x" * 1000


async def test_a_strict_provider_accepts_a_cut_at_every_position_of_a_parallel_batch(serve, model_server):
    cuts = []

    def cut(messages):
        if len(messages) == 5:  # The task, the reply and its three results.
            cuts.append(position := int(messages[0].content.split()[-1]))
            ask = ChatMessage("user", "words=1")
            return [*messages[position:], ask] if position >= 0 else [*messages[:position], ask]
        return None

    client = await serve(
        Agent(model=OpenAIChatModel("any", base_url=model_server), tools=[page], compaction_hook=cut)
    )
    for position in range(-4, 6):
        session = client.session("agent")
        assert (await session.run(f"rounds=1 calls=3 tool=page {position}")).output == "w0 "
        memory = await session.memory()
        assert len(memory.messages) == 6
        assert_well_formed(memory.compaction.messages)
    assert cuts == list(range(-4, 6))


async def test_a_summary_replaces_old_steps_from_then_on_also_in_a_copy(serve, temporal):
    model = ScriptedModel(lambda messages: f"re: {messages[-1].content}")
    client = await serve(
        Agent(model=model, compaction_hook=lambda messages: "They counted." if len(messages) == 5 else None)
    )
    session = client.session("agent")
    for number in "123":
        await session.run(number)
    await (await session.fork()).run("4")
    assert [m.content.splitlines()[-1] for m in model.calls[-1].messages] == [
        "They counted.",
        "3",
        "re: 3",
        "4",
    ]
    await (await session.fork(at=2)).run("5")
    assert [m.content for m in model.calls[-1].messages] == ["1", "re: 1", "5"]
    assert len((await session.memory()).steps) == 6
    assert activity_names(await history_of(temporal, session.workflow_id)) == ["compact", "model"] * 3


async def test_only_the_latest_compaction_is_stored(serve):
    client = await serve(
        Agent(model=ScriptedModel(lambda _: "Hm."), compaction_hook=lambda m: f"{len(m)} before")
    )
    for _ in range(3):
        await client.session("agent", "s").run("Hi.")
    assert len(await client._link.store.db.all("SELECT 1 FROM entries WHERE body LIKE '%Summary of%'")) == 1


def limited(limit, steps):
    def reply(messages):
        assert_well_formed(messages)
        if sum(len(message.content) for message in messages) > limit:
            raise ModelContextLengthError("too long")
        if messages[0].content.startswith("Summarise"):
            return ChatMessage("assistant", "Pages were read.", usage=Usage(1, 1))
        return steps.pop(0)

    return ScriptedModel(reply)


async def test_an_overflow_brings_a_built_in_summary_in_parts_and_one_more_try(serve):
    model = limited(2500, [call("page"), [call("page", text=str(n)) for n in range(4)], "Done."])
    other = Agent("other", model=model, compaction_hook=lambda messages: None)  # Its hook is its own.
    session = (await serve(AgentGroup(Agent(model=model, tools=[page]), [other]))).session("agent")
    result = await session.run("Read.")
    summary, task = model.calls[-1].messages
    assert (
        summary.content.count("Pages were read.") == result.usage.output_tokens > 1
        and task.content == "Read."
    )
    assert result.output == "Done." and len((await session.memory()).steps) == 4


async def test_a_second_overflow_fails_the_turn_and_the_session_recovers(serve):
    session = (await serve(Agent(model=limited(2500, ["Fine."])))).session("agent")
    with pytest.raises(ModelContextLengthError):
        await session.run("x" * 3000)
    assert (await session.run("Shorter.")).output == "Fine."
