"""A day at the support desk, played from the customer's side and the manager's."""

import asyncio
import json
from collections.abc import AsyncIterator
from datetime import date
from tempfile import TemporaryDirectory

from app import HERE, Triage, agents

import perdure
from perdure import ApprovalEvent, Client, Event, Principal, Session, ToolCallEvent, Turn, print_events

CUSTOMER = Principal("shop", "customer-1")
MANAGER = Principal("shop", "manager-1", roles=["manager"])


async def say(session: Session, message: str) -> Turn:
    print(f"customer> {message}")
    return await session.send(message)


async def correct_a_mistake(session: Session) -> Turn:
    turn = await say(session, "Please refund order 1001. It came broken.")

    async def with_a_correction() -> AsyncIterator[Event]:
        correction = "Sorry, I meant order 1002."
        async for event in turn.events():
            yield event
            if isinstance(event, ToolCallEvent) and correction:
                await session.steer(correction)
                print(f"customer> {correction}")
                correction = ""

    await print_events(with_a_correction())
    return turn


async def refund_with_a_manager(client: Client, session: Session) -> None:
    turn = await say(session, "Please refund order 1003 too.")

    async def with_a_manager() -> AsyncIterator[Event]:
        async for event in turn.events():
            yield event
            if isinstance(event, ApprovalEvent) and event.request.status == "pending":
                print(f"The session is {await session.status()}.")
                await work_through_the_inbox(client)

    await print_events(with_a_manager())


async def work_through_the_inbox(client: Client) -> None:
    """This could be days later, in another process: it needs no session and no agent code."""
    for request in await client.approvals(principal=MANAGER):
        try:
            await client.approve(request.id, principal=CUSTOMER)
        except perdure.NotAllowedError as error:
            print(f"The customer tries to approve it. {error}")
        print(f"manager> Approve {request.tool_name} {request.arguments} for {request.user_id}.")
        await client.approve(request.id, principal=MANAGER)


async def take_another_path(session: Session, turn: Turn) -> None:
    fork = await session.fork(at=turn.id)
    kept, whole = await fork.memory(), await session.memory()
    print(f"The fork has {len(kept.steps)} of the session's {len(whole.steps)} steps.")
    await print_events((await say(fork, "What became of order 1002?")).events())


async def triage_the_tickets(client: Client) -> None:
    lines = (HERE / "tickets.jsonl").read_text(encoding="utf-8").splitlines()
    batch = client.map("triage", map(json.loads, lines), id=f"nightly-{date.today()}", concurrency=2)
    for item in await batch:
        print(f"{item.message:<48}{item.error or item.result.parse(Triage)}")
    await batch  # As a job would after a crash. It finds each ticket's session, and asks no model.
    print(f"After a second run, {len(await client.sessions(agent='triage'))} sessions exist.")


async def main(folder: str) -> None:
    async with perdure.local(*agents, path=folder) as client:
        session = client.session("support", id="ticket-1", principal=CUSTOMER)
        print("1. A customer corrects a mistake in mid-turn")
        first_turn = await correct_a_mistake(session)
        print("\n2. A large refund waits for a manager")
        await refund_with_a_manager(client, session)
        print("\n3. A fork goes back to the end of the first turn")
        await take_another_path(session, first_turn)
        print("\n4. The nightly triage")
        await triage_the_tickets(client)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        asyncio.run(main(folder))
