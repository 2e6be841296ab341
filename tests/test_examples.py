"""Each example runs as a user runs it: as a process, in an empty folder, with no key."""

import os
import subprocess
import sys
from pathlib import Path
from typing import get_args

import httpx
import pytest
from support.kit import until

from perdure import Event, Principal

EXAMPLES = Path(__file__).parent.parent / "examples"
SCRIPTS = [*sorted(path.name for path in EXAMPLES.glob("*.py")), "support/tour.py"]

pytestmark = pytest.mark.timeout(300)


def without_models(variables):
    return {k: v for k, v in variables.items() if k != "PERDURE_MODEL" and not k.endswith("_API_KEY")}


@pytest.fixture
def run(tmp_path):
    folder, scratch = tmp_path / "cwd", tmp_path / "tmp"
    folder.mkdir()
    scratch.mkdir()

    def run(script, *arguments, exit_code=0, **variables):
        done = subprocess.run(
            [sys.executable, EXAMPLES / script, *arguments],
            cwd=folder,
            env={**without_models(os.environ), "TMPDIR": str(scratch), **variables},
            capture_output=True,
            text=True,
        )
        assert done.returncode == exit_code, done.stdout + done.stderr
        assert not [*folder.iterdir(), *scratch.rglob("*.db")]
        return done

    return run


def assert_in_order(text, *parts):
    rest = text
    for part in parts:
        assert part in rest, f"{part!r} is missing, or out of order, in:\n{text}"
        rest = rest.partition(part)[2]


def test_the_index_lists_every_example():
    index = (EXAMPLES / "README.md").read_text()
    assert [script for script in SCRIPTS if script not in index] == []


def test_the_model_sees_each_tool_error_and_recovers(run):
    assert_in_order(
        run("tool_errors.py").stdout,
        "[unknown_tool]",
        "[validation]: Invalid arguments",
        "[validation]: There is no product 'tea'",
        "<- quote: 13.5",
    )


def test_a_saved_chat_continues_by_its_id_and_from_a_file(run):
    recalled = "You told me: My bike is on level 3."
    assert_in_order(run("saved_chat.py").stdout, "start again", "chat> ", recalled, "from-file> ", recalled)


def test_one_turn_shows_every_type_of_event(run):
    every_type = {kind.model_fields["type"].default for kind in get_args(get_args(Event)[0])}
    lines = run("every_event.py").stdout.splitlines()
    assert {line.split()[0] for line in lines} == every_type
    assert lines[-1].split()[:3] == ["final", "operator", "completed:"]


def test_a_tool_is_on_offer_only_while_it_is_added(run):
    refusal = "Please sign in first."
    assert_in_order(run("live_tools.py").stdout, refusal, "[signed in]", "$120", "[signed out]", refusal)


def test_a_model_that_cannot_stream_calls_tools_and_answers(run):
    assert_in_order(run("non_streaming_model.py").stdout, "<- add: 42", "It is 42.")


def test_the_repository_assistant_loads_its_skill_and_stays_in_its_folder(run, tmp_path):
    repository = tmp_path / "repository"
    repository.mkdir()
    (repository / "README.md").write_text("A tiny project.")
    (repository / ".env").write_text("KEY=1")
    (tmp_path / "LICENSE").write_text("Not for the model.")
    output = run("repo_assistant.py", repository).stdout
    assert_in_order(output, "Read the README first", '<- list_files: ["README.md"]', "A tiny project.")
    assert "outside the repository" in output and "Not for the model." not in output


def test_limits_time_out_redact_cut_and_keep_order(run):
    done = run("tool_limits.py")
    for result in ("<- ping [timeout]", "<- count_users [execution]: ConnectionError\n", "characters cut"):
        assert_in_order(done.stdout, result, "migrate: [1]", "migrate: [1, 2]", "migrate: [1, 2, 3]")
    assert "swordfish" in done.stderr and "swordfish" not in done.stdout


def test_each_turn_goes_from_the_coordinator_to_a_specialist(run):
    assert_in_order(
        run("specialists.py").stdout,
        "[travel hands over to hotels]",
        "[travel hands over to weather]",
        "<- forecast: Rain in Porto.",
        "[travel hands over to hotels]",
        '<- book: ["Porto", "Faro"]',
    )


def test_the_support_tour_steers_approves_forks_and_triages(run):
    output = run("support/tour.py").stdout
    assert_in_order(
        output,
        "Sorry, I meant order 1002.",
        "<- policy_expert: Yes.",
        "<- refund: Refunded $35",
        "The session is waiting_approval.",
        "Only a holder of the role 'manager'",
        "<- refund: Refunded $480",
        "The fork has",
        "we have refunded $35.",
        "queue='refunds' urgent=True",
        "queue='other' urgent=False",
        "After a second run, 4 sessions exist.",
    )
    assert output.count("-> refund(") == 2 and output.count("[approval of refund: pending]") == 1


async def test_the_command_serves_the_support_desk(env, client, tmp_path):
    command = [sys.executable, "-m", "perdure", "worker", f"{EXAMPLES / 'support' / 'app.py'}:agents"]
    with subprocess.Popen(command, env=without_models(env), cwd=tmp_path) as worker:
        try:
            await until(client.agents)
            session, manager = client.session("support"), Principal(roles=["manager"])
            assert (await session.run("Refund order 1004.")).output.startswith("No. The limit is 30 days")
            assert "no order 9999" in (await session.run("Refund order 9999.")).output
            turn = await session.send("Refund order 1003.")
            await until(session.approvals)
            (request,) = await client.approvals(principal=manager)
            await client.deny(request.id, principal=manager, reason="It has been used.")
            assert "It has been used." in (await turn.result()).output
        finally:
            worker.terminate()


# Two scripts with wiring of their own meet a server. For the rest, a refusal is proof, and starts no stack.
SERVED = ["non_streaming_model.py", "support/tour.py"]


@pytest.mark.parametrize("script", [script for script in SCRIPTS if script not in SERVED])
def test_an_example_refuses_a_wrong_model_name_from_the_environment(run, script):
    assert "'nowhere:any' names no model" in run(script, exit_code=1, PERDURE_MODEL="nowhere:any").stderr


@pytest.mark.parametrize("script", SERVED)
def test_an_example_asks_the_model_that_the_environment_names(run, script, model_server):
    def requests():
        return httpx.get(f"{model_server}/stats", trust_env=False).json()["requests"]

    before = requests()
    output = run(script, PERDURE_MODEL="openai:any", OPENAI_BASE_URL=model_server).stdout
    assert "w3 w4" in output and requests() > before
