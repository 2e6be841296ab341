import asyncio
import re
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import suppress

import httpx
import pytest
import trustme
from wire_kit import ASK, chat, collect, sse, text_reply

from perdure import ChatMessage
from perdure.adapters import OpenAIChatModel, connections
from perdure.errors import ModelConnectionError, ModelError


class Server:
    """Runs on a loop of its own. A request for the model "slow" gets one event, and then silence."""

    def __init__(self):
        self.accepted = self.open = 0
        self.changed = threading.Condition()

    def count(self, change):
        with self.changed:
            self.accepted += change > 0
            self.open += change
            self.changed.notify_all()

    def wait_until_all_closed(self):
        with self.changed:
            assert self.changed.wait_for(lambda: self.open == 0, timeout=30)

    async def serve(self, reader, writer):
        self.count(+1)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                slow = b'"slow"' in await reader.readexactly(
                    int(re.search(rb"(?i)content-length: (\d+)", head)[1])
                )
                body = (sse(chat(content="a")) if slow else text_reply("openai_chat")).encode()
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body) + slow, body))
        writer.close()
        self.count(-1)


@pytest.fixture
def server():
    server, loop = Server(), asyncio.new_event_loop()
    listener = loop.run_until_complete(asyncio.start_server(server.serve, "127.0.0.1", 0, backlog=512))
    url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    server.model = lambda name="m": OpenAIChatModel(name, base_url=url, api_key="")
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield server
    loop.call_soon_threadsafe(listener.close)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def test_adapters_share_a_connection_that_closes_with_its_loop(server):
    kept = server.model()

    async def calls():
        for model in (kept, server.model(), server.model()):
            assert (await collect(model)).text == "Sunny."

    for runs in (1, 2):
        asyncio.run(calls())
        server.wait_until_all_closed()
        assert server.accepted == runs


async def test_an_adapter_works_again_after_it_is_closed(server):
    model = server.model()
    for _ in range(2):
        await collect(model)
        await model.aclose()
        server.wait_until_all_closed()
    assert server.accepted == 2


async def test_connections_that_idle_too_long_are_closed(server, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.05)
    await server.model().aclose()
    await asyncio.gather(*(collect(server.model()) for _ in range(5)))
    await asyncio.to_thread(server.wait_until_all_closed)
    assert server.accepted == 5
    await server.model().aclose()


async def test_hundreds_of_streams_are_open_at_once_and_each_closes_when_left_or_cancelled(server):
    streams = [server.model("slow").stream(ASK) for _ in range(300)]
    await asyncio.gather(*map(anext, streams))
    assert server.open == 300
    waiting = [asyncio.ensure_future(anext(stream)) for stream in streams[:150]]
    for stream in streams[150:]:
        await stream.aclose()
    for task in waiting:
        task.cancel()
    await asyncio.wait(waiting)
    await asyncio.to_thread(server.wait_until_all_closed)


async def test_https_is_verified_and_a_connection_that_the_server_closed_is_replaced(monkeypatch):
    authority, server, writers = trustme.CA(), Server(), []
    theirs, ours = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("localhost").configure_cert(theirs)
    monkeypatch.setattr(connections, "_tls", lambda: ours)

    async def serve(reader, writer):
        writers.append(writer)
        await server.serve(reader, writer)

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=theirs) as listener:
        port = listener.sockets[0].getsockname()[1]
        model, misnamed = (
            OpenAIChatModel("m", base_url=f"https://{host}:{port}", api_key="")
            for host in ("localhost", "127.0.0.1")
        )
        with pytest.raises(ModelError, match=r"(?i)certificate"):
            await collect(model)
        authority.configure_trust(ours)
        with pytest.raises(ModelError, match=r"(?i)certificate"):
            await collect(misnamed)
        assert [(await collect(model)).text for _ in range(2)] == ["Sunny."] * 2 and server.accepted == 1
        writers[0].close()
        await writers[0].wait_closed()
        assert (await collect(model)).text == "Sunny." and server.accepted == 2
        await model.aclose()


async def test_a_server_that_is_down_is_a_connection_error():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(ModelConnectionError, match=address):
            await collect(OpenAIChatModel("m", base_url=f"http://{address}", api_key=""))


async def answering(reply, heard):
    async def serve(reader, writer):
        heard.append(await reader.readuntil(b"\r\n\r\n"))
        if length := re.search(rb"(?i)content-length: (\d+)", heard[-1]):
            await reader.readexactly(int(length[1]))
        writer.write(reply)
        writer.close()

    listener = await asyncio.start_server(serve, "127.0.0.1", 0)
    return listener, f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"


def cut_off(body):
    return b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (len(body), body.encode())


async def test_what_a_server_said_before_it_hung_up_reaches_a_slow_reader():
    listener, address = await answering(cut_off("last words"), [])
    async with listener, connections.send(httpx.Request("POST", f"http://{address}"), None) as response:
        while not response.stream._response.content.exception():
            await asyncio.sleep(0.001)
        chunks = response.aiter_bytes()
        assert await anext(chunks) == b"last words"
        with pytest.raises(httpx.TransportError):
            await anext(chunks)


async def test_a_large_request_goes_through_the_proxy_with_the_urls_user_in_a_header(monkeypatch):
    heard = []
    listener, address = await answering(cut_off(text_reply("openai_chat")), heard)
    monkeypatch.setenv("http_proxy", address)
    async with listener:
        model = OpenAIChatModel("m", base_url="http://ann:pw@model.invalid/v1", api_key="")
        assert [d.content async for d in model.stream([ChatMessage("user", "x" * 2_000_000)]) if d.content]
    assert heard[0].startswith(b"POST http://model.invalid/v1/chat/completions ")
    assert b"Basic YW5uOnB3" in heard[0] and b"accept-encoding" not in heard[0].lower()


async def test_a_proxy_that_refuses_a_tunnel_is_reported_without_its_password(monkeypatch):
    listener, address = await answering(b"HTTP/1.1 407 Who are you\r\ncontent-length: 0\r\n\r\n", [])
    monkeypatch.setenv("https_proxy", f"http://ann:hunter2@{address}")
    async with listener:
        with pytest.raises(ModelConnectionError, match="Who are you") as caught:
            await collect(OpenAIChatModel("m", base_url="https://model.invalid", api_key=""))
    assert "hunter2" not in str(caught.value)


def test_importing_the_adapters_and_the_testing_kit_loads_no_extra():
    code = (
        "import sys, perdure.adapters, perdure.testing; print({'google.auth', 'pytest'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
