"""A chat outlives the stack that began it: by its id in the same store, or anywhere as a JSON file."""

import asyncio
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import perdure
from perdure import Agent, ChatMessage, Memory, Session
from perdure.testing import ScriptedModel


def recall(messages: list[ChatMessage]) -> str:
    *earlier, _ = [message.content for message in messages if message.role == "user"]
    return f"You told me: {earlier[0]}" if earlier else "Noted."


agent = Agent("notes", model=os.environ.get("PERDURE_MODEL") or ScriptedModel(recall))


async def say(session: Session, message: str) -> None:
    print(f"{session.id}> {message}")
    print((await session.run(message)).output)


async def main(folder: Path) -> None:
    async with perdure.local(agent, path=folder) as client:
        session = client.session(agent, id="chat")
        await say(session, "My bike is on level 3.")
        (folder / "chat.json").write_text((await session.memory()).dump_json(), encoding="utf-8")

    print("[Temporal and the worker have stopped, and start again]")
    async with perdure.local(agent, path=folder) as client:
        await say(client.session(agent, id="chat"), "Where is my bike?")

        memory = Memory.load_json((folder / "chat.json").read_bytes())
        await say(client.session(agent, id="from-file", memory=memory), "Where did I leave it?")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder)))
