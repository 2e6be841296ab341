"""Real API processes: they share nothing, take load, and stop promptly."""

import asyncio
import signal
import socket
from contextlib import AsyncExitStack

import httpx
import pytest
from http_kit import SSE, all_events, events, refusal, say, start, waiting
from support.kit import next_event, shown, until

from perdure import TurnStarted

STREAMS = 500

HOST_APP = """
import fastapi, uvicorn, perdure.server
app = fastapi.FastAPI()
app.mount("/", perdure.server.create_app())
uvicorn.run(app, port=0)
"""


async def test_a_turn_started_on_a_process_that_is_killed_is_approved_on_another(stack, api_process, effects):
    (first, there), (_, here) = await asyncio.gather(api_process(), api_process())
    async with there.stream(
        "POST", "/agents/shop/turns", json={"message": "refund 7"}, headers=SSE
    ) as response:
        seen = []
        async for event in events(response):
            seen.append(event)
            if event.type == "approval":
                break
        first.kill()
    decided = await here.post(f"/approvals/{seen[-1].request.id}", json={"decision": "approve"})
    assert decided.json()["status"] == "approved"
    url = response.headers["content-location"]
    seen += await all_events(here, url, headers={"Last-Event-ID": seen[-1].cursor})
    assert shown(seen) == ["Checking.", "refunded 7"] and effects.lines() == ["refund 7"]


@pytest.mark.parametrize("arguments", [(), ("-c", HOST_APP)], ids=["serve", "mounted"])
async def test_open_streams_and_waits_do_not_hold_up_a_shutdown(stack, api_process, arguments):
    process, http = await api_process(*arguments)
    wait = asyncio.create_task(say(http, "refund 7", session_id="s"))
    await waiting(http)
    async with http.stream("GET", "/sessions/s/events") as response:
        stream = events(response)
        await next_event(stream, TurnStarted)
        process.send_signal(signal.SIGTERM)
        async for _ in stream:  # A stream that was cut, and not ended, would raise.
            pass
    assert "stopping" in refusal(await wait, 503) and (await wait).json()["error"]["session_id"] == "s"
    await until(lambda: process.poll() is not None)
    assert "Traceback" not in process.log.read_text() and "key-ann" not in process.log.read_text()


async def open_stream(http, url, receive_buffer=None):
    """A bare connection, since httpx's pool is slow with hundreds."""
    made = socket.socket()
    if receive_buffer:
        made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    made.connect((http.base_url.host, http.base_url.port))
    reader, writer = await asyncio.open_connection(sock=made)
    writer.write(f"GET {url} HTTP/1.0\r\nHost: x\r\nAuthorization: Bearer key-ann\r\n\r\n".encode())
    assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
    return reader, writer


async def events_in(body):
    return [
        event
        async for event in events(httpx.Response(200, content=body, headers={"content-type": SSE["Accept"]}))
    ]


async def test_five_hundred_open_streams_all_get_every_event(stack, api_process, effects):
    _, http = await api_process()
    urls = [(await start(http, "hold gate"))["stream_url"] for _ in range(10)]
    async with AsyncExitStack() as exits:
        readers = []
        for number in range(STREAMS):
            reader, writer = await open_stream(http, urls[number % len(urls)])
            exits.callback(writer.close)
            readers.append((reader, await reader.readuntil(b'"one "')))
        effects.open("gate")
        for reader, beginning in readers:
            seen = await events_in(beginning + await reader.read())
            assert shown(seen) == ["one two"] and seen[-1].status == "completed"


async def test_a_reader_that_stalls_holds_up_nobody_and_later_misses_nothing(http, effects):
    await start(http, "hold gate", session_id="s")
    url = (await start(http, "flood 40", session_id="s"))["stream_url"]
    reader, writer = await open_stream(http, url, receive_buffer=4096)
    effects.open("gate")
    quick = await all_events(http, url)
    assert (await say(http, "hi", session_id="s")).json()["output"] == "echo hi"
    slow = await events_in(await reader.read())
    writer.close()
    assert shown(slow) == shown(quick) == ["x" * 4_000_000]
