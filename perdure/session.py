"""A handle on one conversation."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, Unpack

from perdure import decisions
from perdure.approvals import ApprovalRequest
from perdure.directory import Directory
from perdure.errors import (
    InvalidInputError,
    NotFoundError,
    UnavailableError,
    WrongStoreError,
)
from perdure.events import Event
from perdure.inputs import SendOptions, message_of, new_id
from perdure.link import Link
from perdure.log import logger
from perdure.memory import Memory, TaskStep
from perdure.messages import Usage
from perdure.principal import checked_id
from perdure.results import SessionInfo, SessionStatus, TurnResult
from perdure.store import Change, apply, approvals, catalog, inbox, persist, steps, transcript
from perdure.store.catalog import Address
from perdure.store.database import T, Tx
from perdure.store.feed import Feed
from perdure.store.ledger import Ledger, Snapshot
from perdure.store.paging import MAX_PAGE
from perdure.turn import Follower, Turn

CREATION_POLL_SECONDS = 0.05


class Session:
    """Get one from `client.session`. Until its first message it is idle and empty."""

    def __init__(
        self, link: Link, directory: Directory, address: Address, memory: Memory | None = None
    ) -> None:
        self.id, self.workflow_id, self.principal = address.id, address.workflow_id, address.principal
        self._link, self._directory, self._address, self._seed = link, directory, address, memory
        self._database = link.store.db

    async def run(self, message: str, **options: Unpack[SendOptions]) -> TurnResult:
        """Send, then wait. A failed turn raises its error, and can be resumed."""
        return await (await self.send(message, **options)).result()

    async def stream(self, message: str, **options: Unpack[SendOptions]) -> AsyncGenerator[Event]:
        """Send, then yield that turn's events. Leaving early never stops the turn."""
        async with aclosing((await self.send(message, **options)).events()) as events:
            async for event in events:
                yield event

    async def send(self, message: str, **options: Unpack[SendOptions]) -> Turn:
        """Returns once the message is durable. Sending the same `id` again gives the same turn."""
        return await self._send(message_of(message, self.principal, options))

    async def steer(self, message: str, **options: Unpack[SendOptions]) -> Turn:
        """Join the running turn at its next step. If it has none, or none is running, this is a `send`."""
        return await self._send(message_of(message, self.principal, options, steer=True))

    async def _send(self, message: inbox.Message) -> Turn:
        turn_id = message.task.turn_id
        _, session = await self._create_and(partial(inbox.send, message=message))
        logger(session_id=self.id, turn_id=turn_id).debug("message accepted")
        try:
            await self._link.signal(session, "send")
        except UnavailableError as error:
            raise UnavailableError(
                f"{error} The message is stored, and runs when Temporal is back. "
                f"Sending it again with id={turn_id!r} is safe."
            ) from None
        return self._turn(turn_id, session.uid)

    def turn(self, id: str) -> Turn:
        """The turn of that id, from any process."""
        return self._turn(checked_id("turn id", id))

    def _turn(self, turn_id: str, uid: str | None = None) -> Turn:
        async def follower() -> Follower:
            return Follower(self._link, self._directory, uid or (await self._require()).uid)

        return Turn(turn_id, self.id, follower)

    async def events(self, after: str | None = None, *, follow: bool = True) -> AsyncGenerator[Event]:
        """Every event after a cursor, or from the start. It ends if the session is deleted.

        Args:
            follow: Wait for more. With False, stop after the events that there are now.
        """
        place = Feed("", after)
        while not (session := await persist(self._find)) and follow and not place.seq:
            await asyncio.sleep(CREATION_POLL_SECONDS)
        place.check_within(session.seq if session else 0)
        if session:
            place.uid = session.uid
            with suppress(NotFoundError):
                async for event in Follower(self._link, self._directory, session.uid).events(
                    place, follow=follow
                ):
                    yield event

    async def interrupt(self) -> bool:
        """Stop the running turn, and hold the queue until `resume` or `send`. False if none was running."""
        found = await self._find()
        return found is not None and await self._link.interrupt(found.uid, inbox.interrupt)

    async def resume(self) -> Turn:
        """Carry on an interrupted, failed or imported turn, with a fresh budget. Repeating it is harmless."""
        if not (found := await self._find()):
            raise inbox.nothing_to_resume(self.id)
        turn_id, session = await self._link.store.change(
            found.uid, partial(inbox.resume, principal=self.principal)
        )
        await self._link.nudge(session, "resume")
        return self._turn(turn_id, session.uid)

    async def approvals(self) -> list[ApprovalRequest]:
        """The calls that wait for a decision, those of sub-agents included."""
        found: list[ApprovalRequest] = []
        after = None
        while True:
            page = await approvals.pending(self._database, self.principal, self.id, after, MAX_PAGE)
            found += page
            if not (after := page.next):
                return found

    async def approve(self, call_id: str, *, arguments: Mapping[str, Any] | None = None) -> ApprovalRequest:
        """Let the call run, perhaps edited. A second decision raises `AlreadyDecidedError`."""
        request_id = await self._request_for(call_id)
        return await decisions.decide(
            self._link, self.principal, request_id, approve=True, arguments=arguments
        )

    async def deny(self, call_id: str, *, reason: str | None = None) -> ApprovalRequest:
        """The model gets an error with the reason, and the turn goes on."""
        request_id = await self._request_for(call_id)
        return await decisions.decide(self._link, self.principal, request_id, approve=False, reason=reason)

    async def _request_for(self, call_id: str) -> str:
        return await approvals.id_for_call(
            self._database, self.principal, self.id, checked_id("call id", call_id)
        )

    async def add_tools(self, *names: Any) -> None:
        """Offer these of the agent's `optional_tools`, from the next model call. All are added, or none."""
        checked = await self._tool_names(names)
        await self._create_and(partial(inbox.change_tools, add=checked, remove=[]))

    async def remove_tools(self, *names: Any) -> None:
        checked = await self._tool_names(names)
        await self._create_and(partial(inbox.change_tools, add=[], remove=checked))

    async def _tool_names(self, given: tuple[Any, ...]) -> list[str]:
        """Names or tools, one by one or in a list."""
        items = [
            item for each in given for item in (each if isinstance(each, list | tuple | set) else [each])
        ]
        names = [str(getattr(item, "name", getattr(item, "__name__", item))) for item in items]
        agent = await self._directory.get(self._address.agent or (await self._require()).head.agent)
        if unknown := [name for name in names if name not in (*agent.tools, *agent.optional_tools)]:
            raise InvalidInputError(
                f"Agent {agent.name!r} declares no tool {unknown[0]!r}, so nothing was changed. "
                f"Its optional_tools are: {', '.join(agent.optional_tools) or 'none'}."
            )
        return names

    async def status(self) -> SessionStatus:
        session = await self._find()
        if session and session.head.running and session.head.chain:
            # Only Temporal knows if the workflow was terminated.
            with suppress(UnavailableError, WrongStoreError, NotFoundError):
                await self._link.tend(session, wake=False)
            session = await self._find()
        return session.head.status if session else "idle"

    async def queued(self) -> list[TaskStep]:
        """The messages that wait for their turn, or to steer the running one, oldest first."""
        session = await self._find()
        return await inbox.queued(self._database, session.uid) if session else []

    async def info(self) -> SessionInfo:
        """Raises `NotFoundError` if this owner has no such session."""
        await self._require()
        if info := await catalog.describe(self._database, self._address):
            return info
        raise self._not_found()

    async def usage(self) -> Usage | None:
        """The tokens of all its turns, sub-agents and summaries. None if no provider reported any."""
        session = await self._find()
        return session.head.usage if session else None

    async def memory(self, call_id: str | None = None) -> Memory:
        """The whole record. With `call_id`, that of the sub-agent which the call started."""
        if call_id is not None:
            uid = await steps.sub_agent_of(
                self._database, (await self._require()).uid, checked_id("call id", call_id)
            )
        elif session := await self._find():
            uid = session.uid
        else:
            return Memory()
        return await self._database.read(partial(transcript.read_memory, uid=uid))

    async def fork(self, at: int | str | None = None, *, id: str | None = None) -> "Session":
        """A new session with a copy of this one's memory. No call in it runs again.

        Args:
            at: The number of steps to keep, the id of the last turn to keep, or a cursor. By default, all.
        """
        source = await self._require()
        memory = await self._database.read(partial(transcript.read_memory_until, uid=source.uid, at=at))
        address = Address(
            self.principal, new_id() if id is None else checked_id("session id", id), source.head.agent
        )
        fork = Session(self._link, self._directory, address, memory)
        await fork._find()
        return fork

    async def delete(self) -> None:
        """Stop the session and erase it from the store, freeing its id. Repeating it is harmless."""
        self._seed = None
        if session := await catalog.find(self._database, self._address, deleted_too=True):
            await self._database.write(partial(catalog.tombstone, uid=session.uid))
            await self._link.finish_deleting(session)

    async def _find(self) -> Snapshot | None:
        if self._seed is not None:
            await self._create_and(_nothing_more)
        return await catalog.find(self._database, self._address)

    async def _require(self) -> Snapshot:
        if session := await self._find():
            return session
        raise self._not_found()

    def _not_found(self) -> NotFoundError:
        return NotFoundError(f"There is no session {self.id!r}.")

    async def _create_and(self, change: Change[T]) -> tuple[T, Ledger]:
        if self._address.agent:
            await self._directory.require(self._address.agent)
        seed = self._seed
        key = "" if seed is None else steps.digest(seed.dump_json())

        async def operation(tx: Tx) -> tuple[T, Ledger]:
            return await apply(await catalog.open_or_create(tx, self._address, seed, key), change)

        while True:
            try:
                done = await self._database.write(operation)
            except catalog.BeingDeleted as deletion:
                await self._link.finish_deleting(deletion.session)
            else:
                self._seed = None
                return done

    def __repr__(self) -> str:
        return f"Session(id={self.id!r}, agent={self._address.agent!r})"


async def _nothing_more(ledger: Ledger) -> None:
    pass
