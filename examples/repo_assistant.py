"""Read-only file tools, and a skill that stays out of the prompt until the model loads it.

It reads the folder given as its argument, or else this one.
"""

import asyncio
import os
import sys
from pathlib import Path

from perdure import Agent, ToolCall, ToolCallError, print_events, tool
from perdure.testing import ScriptedModel

HERE = Path(__file__).parent


class Repository:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def _locate(self, path: str) -> Path:
        """The model chooses the path. Links and `..` could lead out, and hidden files often hold keys."""
        found = (self.root / path).resolve()
        if not found.is_relative_to(self.root):
            raise ToolCallError(f"{path} is outside the repository.")
        if any(part.startswith(".") for part in found.relative_to(self.root).parts):
            raise ToolCallError(f"{path} is hidden.")
        return found

    @tool(idempotent=True)
    def list_files(self, folder: str = ".") -> list[str]:
        """List a folder of the repository. The names of folders end in a slash."""
        visible = (path for path in self._locate(folder).iterdir() if not path.name.startswith("."))
        return sorted(f"{path.name}/" if path.is_dir() else path.name for path in visible)

    @tool(idempotent=True, max_output_chars=20_000)
    def read_file(self, path: str) -> str:
        """Read a text file of the repository."""
        return self._locate(path).read_text(encoding="utf-8", errors="replace")


script = [
    ToolCall("c1", "load_skill", {"name": "code-review"}),
    ToolCall("c2", "list_files"),
    [ToolCall("c3", "read_file", {"path": "README.md"}), ToolCall("c4", "read_file", {"path": "../LICENSE"})],
    "A script cannot judge code. Set PERDURE_MODEL for a real review.",
]


def assistant(root: Path) -> Agent:
    repository = Repository(root)
    return Agent(
        "reviewer",
        model=os.environ.get("PERDURE_MODEL") or ScriptedModel(script),
        instructions="You answer questions about a repository. Read before you answer.",
        tools=[repository.list_files, repository.read_file],
        skills=[HERE / "skills"],
    )


if __name__ == "__main__":
    agent = assistant(Path(sys.argv[1]) if len(sys.argv) > 1 else HERE)
    asyncio.run(print_events(agent.run("Review this repository.", stream=True)))
