"""The least that Temporal charges for the same activities. No product could work so: the transcript is
only in the worker's memory, and HTTP is a bare socket."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

from temporalio import activity, workflow
from temporalio.worker import UnsandboxedWorkflowRunner

from benchmarks.systems import shared
from benchmarks.systems.temporal import TIMEOUT, WorkflowClient, run_worker, temporal_client

_server = urlsplit(shared.MODEL_URL)
_idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
_transcripts: dict[str | None, list[dict[str, Any]]] = {}


async def _complete(messages: list[dict[str, Any]]) -> Any:
    reader, writer = _idle.pop() if _idle else await asyncio.open_connection(_server.hostname, _server.port)
    body = json.dumps({"messages": messages}).encode()
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
    (length,) = re.findall(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
    reply = json.loads(await reader.readexactly(int(length)))
    _idle.append((reader, writer))
    return reply["choices"][0]["message"]


@activity.defn
async def model(prompt: str | None) -> dict[str, Any]:
    messages = _transcripts.setdefault(activity.info().workflow_id, [{"role": "user", "content": prompt}])
    messages.append(await _complete(messages))
    return messages[-1]


@activity.defn
async def tool(call: dict[str, Any]) -> None:
    body, arguments = getattr(shared, call["function"]["name"]), json.loads(call["function"]["arguments"])
    result = {"role": "tool", "tool_call_id": call["id"], "content": await body(**arguments)}
    _transcripts[activity.info().workflow_id].append(result)


@workflow.defn
class Turn:
    @workflow.run
    async def run(self, prompt: str) -> str:
        reply = await workflow.execute_activity(model, prompt, start_to_close_timeout=TIMEOUT)
        while calls := reply.get("tool_calls"):
            for call in calls:
                await workflow.execute_activity(tool, call, start_to_close_timeout=TIMEOUT)
            reply = await workflow.execute_activity(model, None, start_to_close_timeout=TIMEOUT)
        return str(reply["content"])


async def work() -> None:
    runner = UnsandboxedWorkflowRunner()
    await run_worker(
        await temporal_client(), workflows=[Turn], activities=[model, tool], workflow_runner=runner
    )


@asynccontextmanager
async def connect() -> AsyncIterator[WorkflowClient]:
    yield WorkflowClient(await temporal_client())
