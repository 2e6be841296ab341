"""Starting and finding sessions. A client needs no agent code."""

from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from typing import Any, Self

from temporalio.client import Client as TemporalClient

from perdure import decisions
from perdure.agent import Runnable
from perdure.approvals import ApprovalRequest
from perdure.batch import Batch
from perdure.directory import Directory
from perdure.errors import InvalidInputError
from perdure.inputs import new_id
from perdure.link import Link
from perdure.memory import Memory
from perdure.principal import Principal, checked_id
from perdure.results import AgentInfo, Page, SessionInfo
from perdure.session import Session
from perdure.store import approvals, catalog
from perdure.store.catalog import Address
from perdure.store.paging import checked_limit


class Client:
    """Wherever a method takes a `principal`, None means the default owner."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._directory = Directory(link)
        self.temporal = link.temporal
        self.closing = AsyncExitStack()
        """What else `close` closes."""

    @classmethod
    async def connect(cls, temporal: TemporalClient | str | None = None, *, store: str | None = None) -> Self:
        """Connect to Temporal and the store.

        Args:
            temporal: An address, or your own client. By default Temporal's variables and profiles decide.
            store: The store's address. By default `PERDURE_STORE`, or else `.perdure/store.db`.
        """
        return cls(await Link.open(temporal, store))

    async def close(self) -> None:
        """Sessions go on without their client."""
        try:
            await self.closing.aclose()
        finally:
            await self._link.store.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def session(
        self,
        agent: str | Runnable | None = None,
        id: str | None = None,
        *,
        principal: Principal | None = None,
        memory: Memory | None = None,
    ) -> Session:
        """A handle, made without I/O. With no `id` the session is new, and with no `agent` it must exist.

        Args:
            memory: Start a new session from this record.
        """
        if agent is None and id is None:
            raise InvalidInputError("Give an agent for a new session, or the id of one that exists.")
        if memory is not None:
            if not isinstance(memory, Memory):
                raise InvalidInputError("memory must be a Memory. Read a saved one with Memory.load_json.")
            memory.check()
        session_id = new_id() if id is None else checked_id("session id", id)
        address = Address(_who(principal), session_id, None if agent is None else _name_of(agent))
        return Session(self._link, self._directory, address, memory)

    async def sessions(
        self,
        *,
        principal: Principal | None = None,
        agent: str | Runnable | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> Page[SessionInfo]:
        """The owner's sessions, newest first."""
        name = None if agent is None else _name_of(agent)
        return await catalog.sessions(self._link.store.db, _who(principal), name, after, checked_limit(limit))

    async def agents(self) -> list[AgentInfo]:
        """The agents that workers have recorded in the store."""
        return await catalog.agents(self._link.store.db)

    async def approvals(
        self, *, principal: Principal | None = None, after: str | None = None, limit: int = 100
    ) -> Page[ApprovalRequest]:
        """Waiting calls, oldest first: in the principal's sessions, or asking for one of its roles."""
        return await approvals.pending(
            self._link.store.db, _who(principal), None, after, checked_limit(limit)
        )

    async def approval(self, id: str, *, principal: Principal | None = None) -> ApprovalRequest:
        """One request, waiting or settled, with who decided it and when."""
        return (await approvals.find(self._link.store.db, _who(principal), checked_id("request id", id)))[1]

    async def approve(
        self, id: str, *, principal: Principal | None = None, arguments: Mapping[str, Any] | None = None
    ) -> ApprovalRequest:
        """As `session.approve`, by the id of a request from `approvals`."""
        return await decisions.decide(self._link, _who(principal), id, approve=True, arguments=arguments)

    async def deny(
        self, id: str, *, principal: Principal | None = None, reason: str | None = None
    ) -> ApprovalRequest:
        return await decisions.decide(self._link, _who(principal), id, approve=False, reason=reason)

    def map(
        self,
        agent: str | Runnable,
        messages: Iterable[str],
        *,
        concurrency: int = 16,
        id: str | None = None,
        principal: Principal | None = None,
        retry_failed: bool = False,
    ) -> Batch:
        """Run each message in a session of its own. Await it for all items in order, or iterate as they end.

        Running the same batch again repeats nothing that finished.

        Args:
            id: Names the batch. By default a digest of the messages does, so give one to run them afresh.
            retry_failed: Resume the items that failed or were interrupted in an earlier run.
        """
        name = _name_of(agent)
        return Batch(
            lambda session_id: self.session(name, session_id, principal=principal),
            name,
            messages,
            concurrency=concurrency,
            id=id,
            retry_failed=retry_failed,
        )


def _who(principal: Principal | None) -> Principal:
    if not isinstance(principal, Principal | None):
        raise InvalidInputError(f"principal must be a Principal(tenant_id, user_id): {principal!r}.")
    return principal or Principal()


def _name_of(agent: str | Runnable) -> str:
    return agent.name if isinstance(agent, Runnable) else checked_id("agent's name", agent)
