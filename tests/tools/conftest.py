import socket
import subprocess
import sys
from pathlib import Path

import pytest
from shop_server import TOKEN

from perdure.mcp import MCPServer

SCRIPT = Path(__file__).with_name("shop_server.py")


class Shop:
    """Runs shop_server.py, and makes clients for it."""

    def __init__(self, folder):
        self.file = folder / "journal"
        self.file.touch()
        self.port = 0
        self.process = None
        self.clients = []

    @property
    def journal(self):
        return self.file.read_text().split()

    def start(self, *flags):
        # The socket listens before the process starts, so a client just waits for it.
        with socket.create_server(("127.0.0.1", self.port)) as listener:
            self.port = listener.getsockname()[1]
            command = [sys.executable, SCRIPT, self.file, str(listener.fileno()), *flags]
            self.process = subprocess.Popen(command, pass_fds=[listener.fileno()])

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def http(self, token=TOKEN, path="/mcp", **options):
        if not self.process:
            self.start()
        url = f"http://127.0.0.1:{self.port}{path}"
        self.clients.append(MCPServer.http(url, headers={"Authorization": f"Bearer {token}"}, **options))
        return self.clients[-1]

    def stdio(self, **options):
        self.clients.append(MCPServer.stdio(sys.executable, [SCRIPT, self.file], **options))
        return self.clients[-1]


@pytest.fixture
async def shop(tmp_path):
    shop = Shop(tmp_path)
    yield shop
    for client in shop.clients:
        await client.aclose()
    shop.stop()
