"""sessions, approvals, migrate and --version."""

import sqlite3
from contextlib import closing
from importlib.metadata import version

import pytest
from support.kit import until, until_status

from perdure import Principal
from perdure.store.schema import MIGRATIONS

ANN = Principal("acme", "ann")
AS_ANN = ("--tenant", "acme", "--user", "ann")
AS_BOSS = ("--tenant", "acme", "--user", "boss", "--role", "manager")


async def test_sessions_are_listed_and_shown_to_their_owner_as_text(desk, perdure):
    await desk.session("desk", "default-owner").run("hello")
    await desk.session("desk", "[red]a", principal=ANN).run("[/oops] :smile: \x1b[2J")
    (listed,) = (await perdure("sessions", "list", "--json", *AS_ANN)).json()
    assert (listed["id"], listed["status"]) == ("[red]a", "idle")
    table = (await perdure("sessions", "list", *AS_ANN)).out
    assert "[red]a" in table and r"[/oops] :smile: \x1b[2J" in table and "default-owner" not in table
    shown = (await perdure("sessions", "show", "[red]a", *AS_ANN)).out
    assert shown.splitlines()[-2:] == [r"you> [/oops] :smile: \x1b[2J", r"echo: [/oops] :smile: \x1b[2J"]
    (await perdure("sessions", "delete", "[red]a")).assert_refused("There is no session '[red]a'")


@pytest.mark.parametrize("words", ["sessions list", "sessions show s", "approvals"])
async def test_a_store_that_no_worker_has_used_is_named(desk, perdure, tmp_path, words):
    elsewhere = f"sqlite:///{tmp_path}/elsewhere.db"
    astray = await perdure(*words.split(), PERDURE_STORE=elsewhere)
    assert f"No worker has used the store {elsewhere}" in astray.err
    assert "No worker" not in (await perdure(*words.split())).err


async def test_a_session_is_interrupted_resumed_and_deleted(desk, perdure, effects):
    session = desk.session("desk", "s")
    turn = await session.send("slow")
    assert (await perdure("sessions", "interrupt", "s", "--json")).json() == {"id": "s", "interrupted": True}
    await until_status(session, "interrupted")
    effects.open("slow")
    assert (await perdure("sessions", "resume", "s")).code == 0
    await turn.result()
    shown = (await perdure("sessions", "show", "s", "--json")).json()
    assert shown["memory"]["steps"][-1]["model_message"]["content"] == "First half. Second half."
    assert (await perdure("sessions", "delete", "s")).code == 0
    assert await desk.sessions() == []


async def test_the_holder_of_a_role_decides_from_the_inbox(desk, perdure):
    turns = [await desk.session("desk", principal=ANN).send(f"wire {amount}") for amount in (1, 2)]

    async def both():
        waiting = await desk.approvals(principal=ANN)
        return len(waiting) == 2 and sorted(waiting, key=lambda request: request.arguments["amount"])

    first, second = await until(both)
    table = (await perdure("approvals", *AS_BOSS)).out
    assert first.id in table and 'wire({"amount": 2})' in table
    (await perdure("approvals", "approve", first.id, *AS_ANN)).assert_refused("role 'manager'")
    (await perdure("approvals", "approve", first.id, "--arguments", "{1", *AS_BOSS)).assert_refused("JSON")
    edit = ("--arguments", '{"amount": 10}', "--json")
    assert (await perdure("approvals", "approve", first.id, *edit, *AS_BOSS)).json()["status"] == "approved"
    assert (await perdure("approvals", *AS_BOSS, "deny", second.id, "--reason", "Too much.")).code == 0
    assert [(await turn.result()).output.splitlines()[0] for turn in turns] == [
        "The tool said: paid 10",
        "The tool said: The call was denied: Too much.",
    ]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("approve", "`approve ID`"),
        ("list r1", "`approve ID`"),
        ("aprove r1", "'aprove' is not one of"),
        ("approve r1 --reason no", "--reason goes with"),
        ("deny r1 --arguments {}", "--arguments goes with"),
    ],
)
async def test_a_muddled_decision_is_refused(perdure, words, cause):
    refused = await perdure("approvals", *words.split())
    assert refused.code == 2 and cause in refused.err


async def test_migrate_makes_the_schema_without_temporal(launch, bare_env, tmp_path):
    done = await launch(bare_env, "migrate")
    assert done.code == 0 and f"schema version {len(MIGRATIONS)}." in done.out
    with closing(sqlite3.connect(tmp_path / ".perdure" / "store.db")) as database:
        assert database.execute("SELECT count(*) FROM sessions").fetchone() == (0,)


async def test_the_version_is_the_packages(launch, bare_env):
    assert (await launch(bare_env, "--version")).out == f"perdure {version('perdure')}\n"
