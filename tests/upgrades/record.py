"""Record this release's workflow histories, store and exported memory: make recordings

Each is named after its own version, so those of earlier releases stay.
"""

import asyncio
import json
import logging
import re
import shutil
import socket
import sqlite3
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from support.kit import until
from upgrades import scenes
from upgrades.scenes import RECORDINGS, clerk, compacting

from perdure import Client, Worker
from perdure.devserver import dev_server
from perdure.store.schema import MIGRATIONS

HISTORIES = {
    "tools": (clerk, lambda session: session.run("note a b"), {}),
    "retry": (clerk, lambda session: session.run("note flaky"), {}),
    "interrupt_and_resume": (clerk, scenes.interrupt_and_resume, {}),
    "approval": (clerk, scenes.approve, {}),
    "sub_agent": (clerk, lambda session: scenes.approve(session, "delegate pay"), {}),
    "compaction": (compacting, lambda session: session.run("note long"), {}),
    "continue_as_new": (clerk, lambda session: session.run("note a"), {"max_history_events": 15}),
}


def save(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")


def lines(items):
    return "[\n" + ",\n".join(json.dumps(item, separators=(",", ":")) for item in items) + "\n]"


def anonymous(history):
    """Without the host's name, which is in identities, and its paths, which are in stack traces."""
    text = re.sub(rf"\d+@{re.escape(socket.gethostname())}", "recorder", history.to_json())
    return json.loads(text, object_hook=lambda part: {k: v for k, v in part.items() if k != "stackTrace"})


async def runs_of(temporal, workflow_id, run_id):
    """A run, its children and its successors, each once it has closed."""
    handle = temporal.get_workflow_handle(workflow_id, run_id=run_id)

    async def closed():
        return (await handle.describe()).close_time

    await until(closed)
    yield (history := await handle.fetch_history())
    for event in history.events:
        child = event.child_workflow_execution_started_event_attributes.workflow_execution
        successor = event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id
        if child.run_id or successor:
            async for run in runs_of(temporal, child.workflow_id or workflow_id, child.run_id or successor):
                yield run


async def record_histories(temporal, store):
    folder = RECORDINGS / "histories" / version("perdure")
    shutil.rmtree(folder, ignore_errors=True)
    async with await Client.connect(temporal, store=store) as client:
        for name, (agent, play, options) in HISTORIES.items():
            async with Worker(agent, temporal=temporal, store=store, idle_seconds=2, **options):
                await play(session := client.session(agent, name))
                last = await temporal.get_workflow_handle(session.workflow_id).describe()
                first = last.raw_description.workflow_execution_info.first_run_id
                runs = [run async for run in runs_of(temporal, session.workflow_id, first)]
            for number, run in enumerate(runs, 1):
                text = f'{{"id":"{run.workflow_id}","events":{lines(anonymous(run)["events"])}}}'
                save(folder / f"{name}-{number}.json", text)


async def record_store(temporal, file):
    store = f"sqlite:///{file}"
    async with await Client.connect(temporal, store=store) as client:
        names = "finished", "interrupted", "waiting", "waiting_below", "queued"
        sessions = {name: client.session(clerk, name) for name in names}
        async with Worker(clerk, temporal=temporal, store=store):
            await sessions["finished"].run("note a")
            await sessions["finished"].run("delegate note b")
            await scenes.interrupt(sessions["interrupted"])
            await scenes.await_approval(sessions["waiting"])
            await scenes.await_approval(sessions["waiting_below"], "delegate pay")
        for turn in ("first", "second"):
            await sessions["queued"].send(f"note {turn}", id=turn)
        readings = {name: await scenes.reading(session) for name, session in sessions.items()}
        memory = await sessions["finished"].memory()
    exported = RECORDINGS / "memories" / str(memory.version)
    save(exported / "memory.json", memory.dump_json(indent=1))
    save(exported / "said.json", lines(scenes.said(memory)))
    folder = RECORDINGS / "stores" / str(len(MIGRATIONS))
    shutil.rmtree(folder, ignore_errors=True)
    save(folder / "readings.json", json.dumps(readings))
    with closing(sqlite3.connect(file)) as database:
        # Temporal's side is not saved, and a turn that is tied to a lost workflow counts as interrupted.
        database.execute("UPDATE sessions SET head = json_set(head, '$.chain', NULL)")
        schema = database.execute(
            "SELECT type, name, sql FROM sqlite_master WHERE sql IS NOT NULL"
        ).fetchall()
        save(folder / "schema.sql", ";\n".join(sql for *_, sql in schema))
        for table in (name for kind, name, _ in schema if kind == "table"):
            save(folder / "tables" / f"{table}.json", lines(database.execute(f"SELECT * FROM {table}")))


async def main():
    with tempfile.TemporaryDirectory() as folder:
        async with dev_server() as server:
            await record_histories(server.client, f"sqlite:///{folder}/histories.db")
        async with dev_server() as server:
            await record_store(server.client, Path(folder, "store.db"))
    print(f"Recorded in {RECORDINGS}.")


if __name__ == "__main__":
    logging.getLogger("perdure").setLevel(logging.ERROR)  # Some calls are meant to fail.
    asyncio.run(main())
