"""The commands that start processes of their own: worker and demo."""

import re
import signal
import socket

import pytest
from cli_kit import alive, descendants
from support.kit import results_of


async def busy_worker(perdure, client, effects, *options):
    worker = perdure("worker", "cli_agents:desk", *options)
    await worker.says("worker started")
    session = client.session("desk")
    await session.send("work")
    await effects.seen("working")
    return worker, session


async def test_sigterm_lets_the_running_tool_finish(perdure, client, effects):
    worker, session = await busy_worker(perdure, client, effects, "--drain-seconds", 100)
    worker.process.terminate()
    await worker.says("worker stopping")
    assert worker.code is None
    effects.open("work")
    assert (await worker).code == 0
    assert [result.content for result in results_of(await session.memory())] == ["worked"]


async def test_a_second_ctrl_c_does_not_wait_for_the_drain(perdure, client, effects):
    worker, _ = await busy_worker(perdure, client, effects, "--drain-seconds", 100)
    worker.process.send_signal(signal.SIGINT)
    await worker.says("worker stopping")
    worker.process.send_signal(signal.SIGINT)
    assert (await worker).code == 130
    assert "Traceback" not in worker.err


async def test_a_worker_that_cannot_start_says_why_in_one_line(perdure):
    (await perdure("worker", "cli_agents:nobody")).assert_refused("has no 'nobody'", "desk")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        refused = await perdure("worker", "cli_agents:desk", TEMPORAL_ADDRESS=address)
    refused.assert_refused(f"Cannot reach Temporal at {address}", "(Connection refused)")


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


async def test_the_demo_proves_its_claims_and_leaves_nothing(launch, bare_env, scratch, tmp_path):
    demo = launch({**bare_env, "TMPDIR": str(scratch)}, "demo")
    await demo.says("Worker B is running")
    children = descendants(demo)
    assert (await demo).code == 0, demo.out + demo.err
    assert re.findall(r"(?m)^(\w+) +worker (\w) \(pid \d+\) +(\d+)", demo.out) == [
        ("find_order", "A", "1"),
        ("refund", "A", "1"),
        ("list_payments", "B", "1"),
        ("ship", "B", "1"),
    ]
    assert children and not alive(children)
    assert not list(scratch.iterdir()) and not (tmp_path / ".perdure").exists()


async def test_ctrl_c_ends_the_demo_and_leaves_nothing(launch, bare_env, scratch):
    demo = launch({**bare_env, "TMPDIR": str(scratch)}, "demo")
    await demo.says("Worker A is running")
    children = descendants(demo)
    demo.process.send_signal(signal.SIGINT)
    assert ((await demo).code, demo.err) == (130, "")
    assert children and not alive(children)
    assert not list(scratch.iterdir())


async def test_the_demo_fails_when_a_side_effect_is_doubled(launch, bare_env, scratch):
    demo = launch({**bare_env, "TMPDIR": str(scratch)}, "demo")
    await demo.says("$ kill -9")
    (ledger,) = scratch.glob("*/side-effects.jsonl")
    with ledger.open("a") as file:
        file.write(ledger.read_text().splitlines()[1] + "\n")
    assert (await demo).code == 1
    assert "did not: The refund did not run again" in demo.err
    assert "exactly once" not in demo.out
