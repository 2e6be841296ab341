import asyncio
import io
import shutil
import subprocess
import sys

import pytest
from support.kit import call, until

import perdure
from perdure import Agent, Approval, ApprovalRequiredError, ConflictError, print_events, tool
from perdure.testing import ScriptedModel


@tool(needs_approval=Approval(role="manager"))
def refund(order: int) -> str:
    return f"refunded \x1b[2J{order}"


def reply(messages):
    return messages[-1].content.splitlines()[0] if messages[-1].role == "tool" else call("refund", order=7)


agent = Agent(model=ScriptedModel(reply), tools=[refund])


async def test_agent_run_answers_and_a_callback_decides_approvals():
    assert await agent.run("Refund.", approve=lambda request: {"order": 8}) == "refunded \x1b[2J8"
    with pytest.raises(ApprovalRequiredError, match="'refund' needs approval"):
        await agent.run("Refund.")


async def test_printed_events_cannot_drive_the_terminal():
    out = io.StringIO()
    answer = await print_events(agent.run("Refund.", stream=True, approve=lambda _: True), file=out)
    assert answer == "refunded \x1b[2J7"
    assert '-> refund({"order": 7})' in out.getvalue() and "\x1b" not in out.getvalue()


async def test_a_local_stack_keeps_a_waiting_turn_from_one_run_to_the_next_and_locks_its_folder(tmp_path):
    manager = perdure.Principal(roles=["manager"])
    client = await perdure.local(agent, path=tmp_path)
    async for event in client.session(agent, "s").stream("Refund.", id="t"):
        if event.type == "approval":
            break
    with pytest.raises(ConflictError, match="Another embedded stack"):
        await perdure.local(agent, path=tmp_path)
    await client.close()
    async with perdure.local(agent, path=tmp_path) as client:
        await client.approve(event.request.id, principal=manager)
        assert (await client.session(agent, "s").turn("t").result()).status == "completed"


async def test_turns_carry_on_after_a_power_cut_undid_temporals_last_commits(tmp_path):
    folder, earlier, reached, power = tmp_path / "stack", tmp_path / "earlier", [], asyncio.Event()

    class Stalling(ScriptedModel):
        async def stream(self, messages, tools=()):
            if messages[-1].content != "Refund.":
                reached.append(messages[-1].content)
                await power.wait()
            async for delta in super().stream(messages, tools):
                yield delta

    def answer(messages):
        return reply(messages) if messages[0].content == "Refund." else "Hello."

    stalling = agent.replace(model=Stalling(answer))
    async with perdure.local(stalling, path=folder) as client:
        await client.session(agent, "decided").send("Refund.", id="t")
        (request,) = await until(client.approvals)
        workflow = client.temporal.get_workflow_handle("perdure:decided")
        await until(lambda: is_waiting(workflow))
    shutil.copytree(folder, earlier)

    async with perdure.local(stalling, path=folder) as client:
        await client.approve(request.id, principal=perdure.Principal(roles=["manager"]))
        await client.session(agent, "started").send("Hi.", id="t")
        await until(lambda: len(reached) == 2)
    for file in folder.glob("temporal.db*"):
        file.unlink()
    for file in earlier.glob("temporal.db*"):
        shutil.copy(file, folder)

    power.set()
    async with perdure.local(stalling, path=folder) as client:
        for name in ("decided", "started"):
            assert (await client.session(agent, name).turn("t").result(30)).status == "completed"


async def test_a_turn_that_was_terminated_just_before_the_stack_stopped_does_not_carry_on(tmp_path):
    async with perdure.local(agent, path=tmp_path) as client:
        await client.session(agent, "s").send("Refund.", id="t")
        await until(client.approvals)
        await client.temporal.get_workflow_handle("perdure:s").terminate()
    async with perdure.local(agent, path=tmp_path) as client:
        assert (await client.session(agent, "s").turn("t").result(30)).status == "interrupted"


async def is_waiting(workflow):
    return await workflow.query("status") == "waiting_approval"


def test_importing_perdure_loads_no_server_or_extra_and_leaves_logging_alone():
    code = (
        "import logging, sys, structlog, perdure;"
        "assert not logging.root.handlers and not structlog.is_configured();"
        "print(*{name.split('.')[0] for name in sys.modules})"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "temporalio" in loaded
    assert not loaded & {"litestar", "uvicorn", "asyncpg", "mcp", "opentelemetry", "a2a", "pytest"}
