"""`perdure dev`: Temporal, the console, and a worker that follows the code."""

import os
import re
import signal
import socket

import httpx
import pytest
from cli_kit import Forked, alive, descendants, get
from support.kit import until

pytestmark = pytest.mark.timeout(400)

ANY_PORTS = ("--port", 0, "--ui-port", 0, "--http-port", 0)
APP = """
import cli_agents
from perdure import Agent
from perdure.testing import ScriptedModel

def reply(messages):
    if messages[-1].content == "work":
        return cli_agents.call("work")
    return f"VERSION after {messages[-1].content}, with {'pears' in messages[0].content}"

agent = Agent("app", model=ScriptedModel(reply), tools=[cli_agents.work], skills=["fruit"])
"""


def address_of(dev, name):
    return re.search(rf"(?m)^{name}  +(\S+)", dev.out)[1]


@pytest.fixture
def dev_env(bare_env, effects):
    return {**bare_env, "EFFECTS": str(effects.folder), "TEMPORAL_NAMESPACE": "ignored"}


async def test_dev_reloads_code_and_skills_and_waits_out_a_syntax_error(launch, dev_env, effects, tmp_path):
    def write_app(version):
        (tmp_path / "app.py").write_text(APP.replace("VERSION", version))
        os.utime(tmp_path / "app.py", (1e9, 1e9))  # As if all the edits were made within a second.

    def write_skill(description):
        (tmp_path / "fruit" / "SKILL.md").write_text(
            f"---\nname: fruit\ndescription: {description}\n---\nEat."
        )

    async def say(message, **headers):
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=100) as http:
            body = {"message": message, "session_id": "one"}
            return (await http.post(f"{url}/agents/app/turns", json=body, headers=headers)).json()

    (tmp_path / "fruit").mkdir()
    write_app("v1")
    write_skill("About apples.")
    dev = launch(dev_env, "dev", "app:agent", *ANY_PORTS)
    await dev.says("perdure chat app")
    url, ui = address_of(dev, "Console and API"), address_of(dev, "Temporal UI")
    assert "<html" in (await get(url)).text and (await get(ui)).status_code == 200
    assert (await say("hi"))["output"] == "v1 after hi, with False"
    assert ui in (await get(f"{url}/sessions/one")).text

    await say("work", Prefer="respond-async")
    await effects.seen("working")
    write_app("v2")
    await dev.says("Reloaded app")
    effects.open("work")
    assert (await say("more"))["output"] == "v2 after more, with False"
    assert "v2 after worked" in (await get(f"{url}/sessions/one")).text

    write_app('"')
    await dev.says("Waiting for a change")
    assert "SyntaxError" in dev.err and "app.py" in dev.err
    await say("meanwhile", Prefer="respond-async")
    write_app("v3")
    await until(lambda: dev.err.count("Reloaded app") >= 2)
    assert (await say("again"))["output"] == "v3 after again, with False"
    assert "v3 after meanwhile" in (await get(f"{url}/sessions/one")).text

    reloads = dev.err.count("Reloaded app")
    write_skill("About pears.")
    await until(lambda: dev.err.count("Reloaded app") > reloads)
    assert (await say("skill"))["output"] == "v3 after skill, with True"

    children = descendants(dev)
    assert any("start-dev" in process.cmdline() for process in alive(children))
    dev.process.kill()
    await until(lambda: not alive(children))


async def test_dev_without_reload_serves_a_chat_in_its_folder_and_stops_cleanly(launch, dev_env):
    dev = launch(dev_env, "dev", "cli_agents:desk", "--no-reload", *ANY_PORTS, how=Forked)
    await dev.says("perdure chat desk")
    found = {"TEMPORAL_ADDRESS": address_of(dev, "Temporal"), "TEMPORAL_NAMESPACE": "default"}
    chat = await launch({**dev_env, **found}, "chat", "desk", input="hello", how=Forked)
    assert (chat.code, chat.out) == (0, "echo: hello\n")
    second = await launch(dev_env, "dev", "cli_agents:desk", *ANY_PORTS, how=Forked)
    second.assert_refused("Another embedded stack")
    children = descendants(dev)
    dev.process.send_signal(signal.SIGINT)
    assert (await dev).code == 0 and "Traceback" not in dev.err
    assert children and not alive(children)


async def test_dev_names_a_port_that_is_in_use(launch, bare_env):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        dev = await launch(bare_env, "dev", "cli_agents:desk", "--port", port, "--ui-port", 0, how=Forked)
    dev.assert_refused(f"Port {port} is not free")


async def test_dev_does_not_wait_for_a_mistyped_target(launch, bare_env):
    (await launch(bare_env, "dev", "cli_agents:nobody", *ANY_PORTS)).assert_refused("has no 'nobody'")
