import pexpect
from cli_agents import desk as agent
from support.kit import until, until_status

from perdure import Principal, Worker

# The prompt turns on bracketed paste once it has the terminal, so keys typed after this are not lost.
READY = "\x1b[?2004h"


async def answer(screen, text):
    await screen.sees(READY)
    screen.send(text + "\r")


async def leave(screen):
    await screen.sees(READY)
    screen.sendeof()
    await screen.sees(pexpect.EOF)
    assert screen.wait() == 0


async def test_piped_lines_are_messages_and_a_failed_turn_can_be_resumed(desk, perdure, effects):
    lines = ["[bold]hi[/bold] \x1b[2J", "", "fail", "/resume", "/bogus", "//etc", "/status"]
    chat = await perdure("chat", "desk", "--session", "s", input="\r\n".join(lines))
    assert chat.out.splitlines() == [
        r"echo: [bold]hi[/bold] \x1b[2J",
        "[failed]",
        "[resumed]",
        "[failed]",
        "echo: /etc",
        "Session s: idle.",
    ]
    assert chat.err.count("ModelAuthError: The key was refused.") == 2
    assert "There is no command '/bogus'" in chat.err
    assert chat.code == 1


async def test_a_pipe_answers_approvals_and_never_approves_by_accident(desk, perdure, effects):
    lines = ["pay 1", "y", "pay 2", "n too much", "pay 3", 'edit {"amount": 30}', "pay 4", "y not?", "y"]
    chat = await perdure("chat", "desk", input="\n".join(lines))
    assert [line for line in effects.lines() if line.startswith("paid")] == ["paid 1", "paid 30"]
    assert "The tool said: The call was denied: too much" in chat.out
    (waiting,) = await desk.approvals()
    assert chat.code == 1 and f"perdure approvals approve {waiting.id}" in chat.err


async def test_ctrl_c_interrupts_the_turn_and_the_chat_goes_on(desk, terminal, effects):
    screen = terminal("chat", "desk", "--session", "s")
    await answer(screen, "slow")
    await screen.sees("First half.")
    screen.sendintr()
    await screen.sees("[interrupted]")
    assert await desk.session(id="s").status() == "interrupted"
    await screen.sees(READY)
    screen.sendintr()
    await screen.sees("No turn is running")
    effects.open("slow")
    await answer(screen, "/resume")
    await screen.sees("Second half.")
    await leave(screen)


async def test_chat_attaches_to_a_waiting_turn_that_someone_else_then_decides(desk, terminal):
    session = desk.session("desk", "s")
    await session.run("earlier")
    await session.send("pay 5")
    await session.send("queued")
    await until_status(session, "waiting_approval")
    screen = terminal("chat", "desk", "--session", "s")
    for text in ("echo: earlier", 'pay({"amount": 5}) needs approval'):
        await screen.sees(text)
    await answer(screen, "perhaps")
    await screen.sees("The call still waits")
    await screen.sees(READY)
    await session.approve((await session.approvals())[0].call_id)
    for text in ("The tool said: paid 5", "you> queued", "echo: queued"):
        await screen.sees(text)
    await leave(screen)


async def test_chat_waits_for_the_holder_of_a_role(desk, perdure):
    chat = perdure("chat", "desk", input="wire 9")
    await chat.says("Waiting for a holder of the role 'manager'")
    (request,) = await until(desk.approvals)
    await desk.approve(request.id, principal=Principal(user_id="boss", roles=["manager"]))
    assert (await chat).code == 0 and "The tool said: paid 9" in chat.out


async def test_chat_says_that_no_worker_runs_and_waits(perdure, temporal, store_url, effects, monkeypatch):
    monkeypatch.setenv("EFFECTS", str(effects.folder))
    async with Worker(agent, temporal=temporal, store=store_url):
        pass
    chat = perdure("chat", "desk", input="hello")
    await chat.says("No worker is running")
    async with Worker(agent, temporal=temporal, store=store_url):
        assert (await chat).out == "echo: hello\n"


async def test_a_wrong_agent_or_store_is_refused_before_any_input(desk, perdure, tmp_path):
    await desk.session("desk").run("Has the worker polled yet?")
    (await perdure("chat", "dsk")).assert_refused("Did you mean 'desk'?")
    elsewhere = f"sqlite:///{tmp_path / 'other.db'}"
    (await perdure("chat", "desk", PERDURE_STORE=elsewhere)).assert_refused("another store")
