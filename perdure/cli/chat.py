"""`perdure chat`."""

import asyncio
import signal
from contextlib import aclosing, suppress
from typing import Annotated

import typer

from perdure import events as ev
from perdure.approvals import ApprovalRequest
from perdure.cli.approvals import call_in, command_to_approve, parse_arguments
from perdure.cli.connecting import AgentName, Roles, Tenant, User, with_client
from perdure.cli.keyboard import keyboard
from perdure.cli.output import complain, tell
from perdure.cli.running import first_of, handling
from perdure.cli.screen import PROMPT, Screen
from perdure.client import Client
from perdure.errors import AlreadyDecidedError, ApprovalRequiredError, InvalidInputError, PerdureError
from perdure.principal import Principal
from perdure.session import Session

RECENT_STEPS = 12
DECISION_POLL_SECONDS = 0.3
ANSWERS = "y to approve, n [REASON] to deny, or edit JSON to change the arguments"
HELP = """\
/resume   Carry on an interrupted or failed turn.
/history  Show the whole conversation.
/status   Show the session's id, state and token count.
/new      Start a new session.
/exit     Leave, as Ctrl-D does. The session is kept.
Ctrl-C interrupts a turn. Begin a message with // to send one that starts with a slash."""


def chat(
    agent: AgentName,
    session: Annotated[str | None, typer.Option(help="Continue this session, or start it.")] = None,
    tenant: Tenant = None,
    user: User = None,
    roles: Roles = None,
) -> None:
    """Talk to an agent. Ctrl-C interrupts its turn, and /help lists the commands."""
    principal = Principal(tenant, user, roles or ())
    raise typer.Exit(with_client(lambda client: Chat(client, agent, session, principal).run(), agent=agent))


class Chat:
    def __init__(self, client: Client, agent: str, session_id: str | None, principal: Principal) -> None:
        self._client, self._agent = client, agent
        self._session: Session = client.session(agent, session_id, principal=principal)
        self._screen, self._keyboard = Screen(), keyboard()
        self._ctrl_c = asyncio.Event()
        self._cursor: str | None = None
        self._sent: str | None = None
        self._asked: set[str] = set()
        self._failed = False

    async def run(self) -> int:
        """Returns the exit code, which tells a script whether anything failed."""
        memory = await self._session.memory()
        self._cursor = memory.cursor
        self._introduce()
        if len(memory.steps) > RECENT_STEPS:
            self._screen.line(f"[{len(memory.steps) - RECENT_STEPS} earlier steps: /history]", "dim")
        self._screen.steps(memory.steps[-RECENT_STEPS:])
        with suppress(EOFError):
            await self._handle("")
            while True:
                line = await self._keyboard.read(PROMPT)
                if line is None:
                    tell("No turn is running. Ctrl-D or /exit leaves.")
                elif line.strip():
                    await self._handle(line)
        return int(self._failed and not self._keyboard.interactive)

    def _introduce(self) -> None:
        hint = " /help lists the commands." if self._keyboard.interactive else ""
        tell(f"Session {self._session.id} with {self._agent}.{hint}")

    async def _handle(self, line: str) -> None:
        """Act on a line and show what follows. Meanwhile, Ctrl-C is for the turn."""
        loop = asyncio.get_running_loop()
        self._ctrl_c.clear()
        with handling(lambda _: loop.call_soon_threadsafe(self._ctrl_c.set), signal.SIGINT):
            try:
                await self._act(line)
                await first_of(self._follow(), self._interrupt_on_ctrl_c())
            except ApprovalRequiredError:
                raise
            except PerdureError as error:
                self._fail(error)

    def _fail(self, error: object) -> None:
        self._failed = True
        self._screen.end_line()
        complain(error)

    async def _act(self, line: str) -> None:
        session = self._session
        match line.strip():
            case "":
                pass
            case "/resume":
                await session.resume()
            case "/history":
                self._screen.steps((await session.memory()).steps)
            case "/status":
                usage = await session.usage()
                tokens = f", {usage.input_tokens} tokens in and {usage.output_tokens} out" if usage else ""
                self._screen.line(f"Session {session.id}: {await session.status()}{tokens}.")
            case "/new":
                self._session = self._client.session(self._agent, principal=session.principal)
                self._cursor = None
                self._introduce()
            case "/help":
                self._screen.line(HELP)
            case "/exit" | "/quit":
                raise EOFError
            case command if command.startswith("/") and not command.startswith("//"):
                raise InvalidInputError(f"There is no command {command[:40]!r}. /help lists them.")
            case _:
                self._sent = (await session.send(line.removeprefix("/"))).id

    async def _interrupt_on_ctrl_c(self) -> None:
        await self._ctrl_c.wait()
        self._ctrl_c.clear()
        await self._session.interrupt()
        if await self._session.status() == "running":
            self._screen.line("[stopping once the running tools finish; Ctrl-C again not to wait]", "yellow")
        await self._ctrl_c.wait()
        self._screen.end_line()

    async def _follow(self) -> None:
        """Show everything until the session is at rest, with turns that others have sent."""
        if not self._sent:  # Attaching: these were announced before our cursor.
            for request in await self._session.approvals():
                await self._ask(request)
        while await self._show_a_turn():
            pass
        if (status := await self._session.status()) in ("interrupted", "failed"):
            tell(f"The last turn stopped ({status}). /resume carries it on, or send a new message.")

    async def _show_a_turn(self) -> bool:
        busy = await self._session.status() in ("running", "waiting_approval")
        async with aclosing(self._session.events(self._cursor, follow=busy)) as events:
            async for event in events:
                self._cursor = event.cursor
                match event:
                    case ev.TurnStarted(resumed=False) if event.turn_id == self._sent:
                        pass
                    case ev.ApprovalEvent(request=ApprovalRequest(status="pending")):
                        await self._ask(event.request)
                    case ev.FinalEvent(error=error):
                        self._screen.event(event)
                        if error:
                            self._fail(f"{error.type}: {error.message}")
                        return True
                    case _:
                        self._screen.event(event)
        return False

    async def _ask(self, request: ApprovalRequest) -> None:
        if request.id in self._asked or not await self._is_open(request):
            return
        self._asked.add(request.id)
        self._screen.line(f"{call_in(request)} needs approval.", "bold yellow")
        if request.role and request.role not in self._session.principal.roles:
            self._screen.line(f"Waiting for a holder of the role {request.role!r}, who can run:", "dim")
            self._screen.line(command_to_approve(request, self._session.principal), "dim")
        else:
            self._screen.line(f"Type {ANSWERS}.", "dim")
            await first_of(self._take_answer(request), self._until_settled(request))

    async def _is_open(self, request: ApprovalRequest) -> bool:
        now = await self._client.approval(request.id, principal=self._session.principal)
        return now.status == "pending"

    async def _until_settled(self, request: ApprovalRequest) -> None:
        """Someone else may decide first, or the request may expire."""
        while await self._is_open(request):
            await asyncio.sleep(DECISION_POLL_SECONDS)

    async def _take_answer(self, request: ApprovalRequest) -> None:
        while True:
            try:
                return await self._decide(request, await self._keyboard.read("approve? ", answer=True))
            except AlreadyDecidedError as error:
                return tell(str(error))
            except (InvalidInputError, EOFError) as error:
                if self._keyboard.interactive and isinstance(error, InvalidInputError):
                    complain(error)
                    continue
                # A pipe's next lines were meant as messages, so they must not be tried as answers.
                command = command_to_approve(request, self._session.principal)
                raise ApprovalRequiredError(
                    f"{str(error) or 'The input ended.'} To decide later: {command}"
                ) from None

    async def _decide(self, request: ApprovalRequest, answer: str | None) -> None:
        if answer is None:
            await self._session.interrupt()
            return
        word, _, rest = answer.strip().partition(" ")
        match word.lower(), rest:
            case "y" | "yes", "":
                await self._session.approve(request.call_id)
            case "n" | "no", reason:
                await self._session.deny(request.call_id, reason=reason or None)
            case "edit", arguments:
                await self._session.approve(request.call_id, arguments=parse_arguments(arguments))
            case _:
                raise InvalidInputError(f"The call still waits for an answer: {ANSWERS}.")
