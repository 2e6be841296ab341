"""What earlier releases left behind still works. `make recordings` adds this release's."""

import base64
import json
import re
from importlib.metadata import version

import pytest
from support.kit import until_status
from temporalio import workflow
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner
from upgrades import scenes
from upgrades.scenes import RECORDINGS, clerk

from perdure import Client, Memory, Worker
from perdure.store import connect
from perdure.store.schema import MIGRATIONS
from perdure.workflows import SessionWorkflow, issue

THIS_RELEASE = RECORDINGS / "histories" / version("perdure")


def load(file):
    return json.loads(file.read_text())


def each(kind):
    folders = sorted((RECORDINGS / kind).iterdir())
    return pytest.mark.parametrize("folder", folders, ids=[folder.name for folder in folders])


async def replay(folder):
    """The failure of each history, or None."""
    replayer = Replayer(workflows=[SessionWorkflow], workflow_runner=UnsandboxedWorkflowRunner())
    failures = {}
    for file in sorted(folder.iterdir()):
        saved = load(file)
        history = WorkflowHistory.from_json(saved.pop("id"), saved)
        result = await replayer.replay_workflow(history, raise_on_replay_failure=False)
        failures[file.stem] = result.replay_failure
    return failures


@each("histories")
async def test_recorded_histories_replay(folder):
    failures = await replay(folder)
    assert failures and failures == dict.fromkeys(failures)


async def test_a_change_to_the_loop_fails_the_replay(monkeypatch):
    async def step_after_a_timer(*arguments, step=issue.step):
        await workflow.sleep(1)
        return await step(*arguments)

    monkeypatch.setattr(issue, "step", step_after_a_timer)
    assert isinstance((await replay(THIS_RELEASE))["tools-1"], workflow.NondeterminismError)


@pytest.mark.parametrize(
    ("history", "signs"),
    [
        ("tools-1", ['"tool:note"', "TIMER_FIRED", "WORKFLOW_EXECUTION_COMPLETED"]),
        ("retry-1", ['"attempt":2']),
        ("interrupt_and_resume-1", ['"signalName":"interrupt"', '"signalName":"resume"']),
        ("approval-1", ['"signalName":"decide"']),
        ("sub_agent-1", ["CHILD_WORKFLOW_EXECUTION_COMPLETED"]),
        ("sub_agent-2", ['"tool:pay"']),
        ("compaction-1", ['"compact"', '"callbacks"']),
        ("continue_as_new-1", ["CONTINUED_AS_NEW"]),
        ("continue_as_new-2", ["continuedExecutionRunId"]),
    ],
)
def test_this_release_has_a_history_of_each_path(history, signs):
    text = (THIS_RELEASE / f"{history}.json").read_text()
    assert [sign for sign in signs if sign not in text] == []


def test_each_schema_and_memory_version_has_a_recording():
    for kind, newest in (("stores", len(MIGRATIONS)), ("memories", Memory().version)):
        recorded = {int(folder.name) for folder in (RECORDINGS / kind).iterdir()}
        assert recorded == set(range(1, newest + 1)), "Run `make recordings`."


def test_recordings_name_no_host_and_no_path():
    for file in RECORDINGS.rglob("*.json"):
        text = file.read_text()
        text += "".join(str(base64.b64decode(data)) for data in re.findall(r'"data":"([^"]*)"', text))
        assert not re.findall(r"\d@[a-zA-Z0-9]|\.py\b|sqlite:", text), file


async def restore(folder, url):
    """With the tables as they were then, and not as today's migrations would make them."""

    async def fill(tx):
        await tx.lock_schema()
        for statement in (folder / "schema.sql").read_text().split(";"):
            await tx.run(statement)
        for file in (folder / "tables").iterdir():
            for row in load(file):
                places = ", ".join(f"${number + 1}" for number in range(len(row)))
                await tx.run(f"INSERT INTO {file.stem} VALUES ({places})", *row)

    database = await connect(url)
    try:
        await database.write(fill)
    finally:
        await database.close()


@pytest.mark.both_stores
@each("stores")
async def test_a_saved_store_is_read_whole_and_carried_on(folder, temporal, store_url):
    await restore(folder, store_url)
    scenes.ran.clear()
    async with await Client.connect(temporal, store=store_url) as client:
        sessions = {info.id: client.session(id=info.id) for info in await client.sessions()}
        readings = {name: await scenes.reading(session) for name, session in sessions.items()}
        assert readings == load(folder / "readings.json")

        async with Worker(clerk, temporal=temporal, store=store_url):
            assert (await sessions["finished"].run("recall")).output == "Done: a"
            assert (await (await sessions["interrupted"].resume()).result()).output == "Heard: stall"
            for name, answer in (("waiting", "Done: paid 5"), ("waiting_below", "Done: Done: paid 5")):
                (request,) = await sessions[name].approvals()
                await sessions[name].approve(request.call_id)
                await until_status(sessions[name], "idle")
                assert (await sessions[name].memory()).messages[-1].content == answer
            assert (await sessions["queued"].turn("second").result()).output == "Done: noted second"
    assert sorted(scenes.ran, key=str) == [5, 5, "first", "second"]


@each("memories")
async def test_a_saved_memory_is_imported_and_carried_on(folder, serve):
    memory = Memory.load_json((folder / "memory.json").read_text())
    assert scenes.said(memory) == load(folder / "said.json")
    session = (await serve(clerk)).session(clerk, memory=memory)
    assert (await session.run("recall")).output == "Done: a"
