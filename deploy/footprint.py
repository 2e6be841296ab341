"""Counts what a turn costs in Temporal and PostgreSQL: python deploy/footprint.py postgresql://...

It starts its own Temporal, and makes and drops its own schema. The counters are the whole PostgreSQL
server's, so nothing else should be using it.
"""

import asyncio
import secrets
import sys
from collections import Counter

import asyncpg
from temporalio.api.enums.v1 import EventType

from perdure import Agent, Client, ToolCall, Worker
from perdure.devserver import dev_server
from perdure.testing import ScriptedModel

TURNS = 3
COUNTERS = """
    SELECT txid_current(), pg_current_wal_insert_lsn() - '0/0', xact_commit
    FROM pg_stat_database WHERE datname = current_database()
"""
BILLED = "WORKFLOW_EXECUTION_SIGNALED", "ACTIVITY_TASK_SCHEDULED", "TIMER_STARTED"


def text(size):
    return secrets.token_urlsafe(size)[:size]


def look_up(key: str) -> str:
    """Look something up."""
    return text(1000)


def agent(chunks):
    def reply(messages):
        if messages[-1].role == "user":
            return ToolCall("", "look_up", {"key": text(20)})
        return [text(1000 // chunks) for _ in range(chunks)]

    return Agent(model=ScriptedModel(reply, delay=0.02), tools=[look_up])


async def converse(client, totals):
    """Each turn has a workflow run to itself, as when people pause between messages."""
    session = client.session("agent")
    for _ in range(TURNS):
        await session.run(text(200))
        run = client.temporal.get_workflow_handle(session.workflow_id)
        await run.result()
        events = (await run.fetch_history()).events
        kinds = [EventType.Name(event.event_type).removeprefix("EVENT_TYPE_") for event in events]
        local = {event.marker_recorded_event_attributes.workflow_task_completed_event_id for event in events}
        totals["history events"] += len(events)
        totals["history bytes"] += sum(event.ByteSize() for event in events)
        totals["actions"] += sum(kind in BILLED for kind in kinds) + len(local - {0})


async def measure(url, temporal, sessions, chunks):
    schema, totals = f"footprint_{secrets.token_hex(4)}", Counter()
    store, database = f"{url}{'&' if '?' in url else '?'}schema={schema}", await asyncpg.connect(url)

    async def table_bytes():
        query = "SELECT format('%I.%I', schemaname, tablename) FROM pg_tables WHERE schemaname = $1"
        total = 0
        for (table,) in await database.fetch(query, schema):
            await database.execute(f"VACUUM FULL {table}")
            total += await database.fetchval(f"SELECT pg_total_relation_size('{table}')")
        return total

    try:
        await (await Client.connect(temporal, store=store)).close()
        empty = await table_bytes()
        await asyncio.sleep(1)  # A backend reports its transactions as it exits.
        await database.execute("SELECT pg_stat_force_next_flush()")
        before = await database.fetchrow(COUNTERS)
        async with (
            Worker(agent(chunks), temporal=temporal, store=store, idle_seconds=1),
            await Client.connect(temporal, store=store) as client,
        ):
            await asyncio.gather(*(converse(client, totals) for _ in range(sessions)))
        await asyncio.sleep(1)
        names = "transactions that write", "WAL bytes", "all transactions"
        for name, first, last in zip(names, before, await database.fetchrow(COUNTERS), strict=True):
            totals[name] = last - first
        totals["stored bytes"] = await table_bytes() - empty
    finally:
        await database.execute(f"DROP SCHEMA IF EXISTS {schema} CASCADE")
        await database.close()
    print(f"Per turn, with {sessions} at once and answers in {chunks} chunks:")
    for name, total in totals.items():
        print(f"  {name:<24}{total / (sessions * TURNS):>10,.1f}")


async def main(url):
    async with dev_server() as server:
        for sessions, chunks in ((30, 1), (30, 100)):
            await measure(url, server.client, sessions, chunks)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
