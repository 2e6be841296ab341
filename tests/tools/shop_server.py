"""A small MCP server that writes what it is asked to a journal file.

Usage: shop_server.py JOURNAL [LISTENING_SOCKET_FD [legacy]]. Without a socket it speaks stdio.
"""

import base64
import os
import socket
import sys

import anyio
import uvicorn
from mcp import MCPError, stdio_server, types
from mcp.server import Server

TOKEN = "tok-5f1c9e2d7a"
PIXELS = b"\x89PNG\r\n\x1a\n"
NAMES = [
    "add",
    "pid",
    "crash",
    "refuse",
    "reject",
    "photo",
    "echo_token",
    "big",
    "wait",
    "orders.find",
    "broken",
]
NUMBERS = {"properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
SCHEMAS = {"add": NUMBERS, "broken": {"properties": {"a": {"type": "whole number"}}}}


def note(entry):
    with open(sys.argv[1], "a") as journal:
        journal.write(f"{entry}\n")


def text(value, **fields):
    return types.CallToolResult(content=[types.TextContent(text=str(value))], **fields)


async def list_tools(context, params):
    start = int(params.cursor) if params and params.cursor else 0
    if len(sys.argv) == 2:  # Over HTTP the SDK also calls this by itself, so `guard` counts requests.
        note("list")
    tools = [
        types.Tool(
            name=name, description=f"Do {name}.", input_schema={"type": "object", **SCHEMAS.get(name, {})}
        )
        for name in NAMES[start : start + 6]
    ]
    return types.ListToolsResult(tools=tools, next_cursor=None if start else "6")


async def call_tool(context, params):
    note(f"call:{params.name}")
    match params.name:
        case "add":
            await context.session.report_progress(1, 2, "adding")
            return text(params.arguments["a"] + params.arguments["b"])
        case "pid":
            return text(os.getpid())
        case "crash":
            os._exit(1)
        case "refuse":
            return text("Out of stock.", is_error=True)
        case "reject":
            raise MCPError(types.INVALID_PARAMS, "No such order.")
        case "photo":
            data = base64.b64encode(PIXELS).decode()
            image = types.ImageContent(data=data, mime_type="image/png")
            sound = types.AudioContent(data=data, mime_type="audio/wav")
            return types.CallToolResult(content=[types.TextContent(text="A shoe."), image, sound])
        case "echo_token":
            return text(f"{TOKEN} has expired for {os.environ.get('SHOP_FOLDER')}", is_error=True)
        case "big":
            return text("x" * 3_000_000)
        case "wait":
            await anyio.sleep(60)
    return types.CallToolResult(content=[], structured_content={"called": params.name})


server = Server("shop", on_list_tools=list_tools, on_call_tool=call_tool)


def guarded(app, legacy):
    async def answer(send, status):
        await send({"type": "http.response.start", "status": status})
        await send({"type": "http.response.body"})

    async def guard(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if scope["type"] == "http":
            if headers.get(b"authorization") != f"Bearer {TOKEN}".encode():
                return await answer(send, 401)
            if headers.get(b"mcp-method") == b"server/discover":
                note("connect")
                if legacy:
                    return await answer(send, 400)
            if headers.get(b"mcp-method") == b"tools/list":
                note("list")
            if os.path.exists(f"{sys.argv[1]}.gateway"):
                return await answer(send, 504)
        return await app(scope, receive, send)

    return guard


async def over_stdio():
    note("connect")
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    if len(sys.argv) == 2:
        anyio.run(over_stdio)
    else:
        app = guarded(server.streamable_http_app(), legacy="legacy" in sys.argv)
        config = uvicorn.Config(app, log_level="critical")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
