import asyncio
import os
from contextlib import suppress
from pathlib import Path

import pexpect
import pytest
from cli_kit import PERDURE, Command, Forked, afresh

HERE = Path(__file__).parent
UNSET = ("TEMPORAL_", "PERDURE_", "OTEL_", "FORCE_COLOR", "PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED")


@pytest.fixture
def bare_env():
    """As a user's shell has it, with none of Perdure's or Temporal's variables."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(UNSET)}
    return {**kept, "PYTHONPATH": os.pathsep.join(map(str, (HERE, HERE.parent))), "COLUMNS": "120"}


@pytest.fixture
def cli_env(bare_env, env):
    ours = ("TEMPORAL_ADDRESS", "TEMPORAL_NAMESPACE", "PERDURE_STORE", "EFFECTS")
    return {**bare_env, **{name: env[name] for name in ours}}


@pytest.fixture
def launch(tmp_path):
    """`launch(env, "worker", ...)` starts the real command, in this test's folder."""
    started = []

    def start(env, *arguments, input="", how=afresh):
        started.append(Command(how, arguments, env, tmp_path, input))
        return started[-1]

    yield start
    for command in started:
        command.process.kill()
        command.process.wait()


@pytest.fixture
def perdure(launch, cli_env):
    """`await perdure("sessions", "list")` runs it to its end, on this test's Temporal and store."""

    def start(*arguments, input="", **variables):
        return launch({**cli_env, **variables}, *arguments, input=input, how=Forked)

    return start


@pytest.fixture
async def desk(serve, effects, monkeypatch):
    """A client, with the agent `desk` served in this process."""
    from cli_agents import desk

    monkeypatch.setenv("EFFECTS", str(effects.folder))
    return await serve(desk)


@pytest.fixture
def terminal(cli_env, tmp_path):
    """The command on a pseudo-terminal. `await screen.sees(text)` waits for output."""
    children = []

    def start(*arguments):
        env = {**cli_env, "TERM": "xterm", "NO_COLOR": "1", "PROMPT_TOOLKIT_NO_CPR": "1"}
        child = pexpect.spawn(
            PERDURE[0], [*PERDURE[1:], *arguments], env=env, cwd=tmp_path, encoding="utf-8", timeout=60
        )
        child.sees = lambda text: asyncio.to_thread(child.expect_exact, text)
        children.append(child)
        return child

    yield start
    for child in children:
        with suppress(pexpect.ExceptionPexpect):
            child.close(force=True)
