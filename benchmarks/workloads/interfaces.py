"""Perdure through HTTP and through its command, beside the SDK."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import httpx

from benchmarks.script import Failed, expect, new_id
from benchmarks.stack import PERDURE_COMMAND, Stack
from perdure.devserver import free_port


class Interfaces:
    def __init__(self, stack: Stack) -> None:
        self.stack, self.sdk, self._port = stack, stack.sdk, free_port()

    async def serve(self) -> None:
        process = await self.stack.spawn(*PERDURE_COMMAND, "serve", "--port", str(self._port))
        while process.returncode is None:
            with suppress(httpx.TransportError):
                await self.http("GET", "/health")
                return
            await asyncio.sleep(0.05)
        raise Failed("the HTTP server ended before it answered")

    async def http(self, method: str, path: str, **options: Any) -> httpx.Response:
        response = await self.stack.http.request(method, f"http://127.0.0.1:{self._port}{path}", **options)
        if response.is_error:
            raise Failed(f"{method} {path}: {response.text}")
        return response

    async def cli(self, *arguments: str, given: str = "") -> list[Any]:
        """The JSON lines that a command prints. Its time includes the start of its process."""
        process = await self.stack.spawn(*PERDURE_COMMAND, *arguments, piped=True)
        output, _ = await process.communicate(given.encode())
        expect(f"the exit code of perdure {arguments[0]}", process.returncode, 0)
        return [json.loads(line) for line in output.splitlines()]

    async def sdk_turn(self, agent: str, prompt: str, session_id: str | None = None) -> str:
        return (await self.sdk.session(agent, session_id).run(prompt)).output

    async def http_turn(self, agent: str, prompt: str, session_id: str | None = None) -> str:
        body = {"message": prompt, "session_id": session_id}
        return str((await self.http("POST", f"/agents/{agent}/turns", json=body)).json()["output"])

    async def cli_turn(self, agent: str, prompt: str) -> str:
        (answer,) = await self.cli_batch(agent, [prompt])
        return answer

    async def cli_batch(self, agent: str, prompts: Sequence[str]) -> list[str]:
        lines = "\n".join(map(json.dumps, prompts))
        return [item["output"] for item in await self.cli("batch", agent, "-", "--id", new_id(), given=lines)]
