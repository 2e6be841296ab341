"""The manual is true: its code runs, its links lead somewhere, and its reference is complete.

A page's `python` blocks run in order as one `__main__`, in a process of their own. `py` blocks only compile.
"""

import ast
import asyncio
import dataclasses
import inspect
import os
import re
import subprocess
import sys
import textwrap
import types
from pathlib import Path
from urllib.parse import unquote

import pytest

import perdure
from perdure import Agent, Approval, PerdureError, RetryPolicy, TurnBudget
from perdure.inputs import SendOptions
from perdure.tools import ToolOptions
from perdure.worker_options import WorkerOptions

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/README.md")])
FENCED = re.compile(r"^( *)(`{3,})([^`\n]*)\n(.*?)^\1\2 *$", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    """Each is padded with blank lines, so that a traceback points into the page."""
    text = read(page)
    return [
        "\n" * text.count("\n", 0, match.start(4)) + textwrap.dedent(match[4])
        for match in FENCED.finditer(text)
        if match[3].split()[:1] == [language]
    ]


def compiled(page, source):
    return compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


def play(page):
    """The loop runs only for blocks that await, so that the others may call `asyncio.run`."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.argv[:], sys.path[0] = [str(page)], os.getcwd()
    with asyncio.Runner() as runner:
        for source in blocks(page, "python"):
            if awaiting := eval(compiled(page, source), vars(main)):
                runner.run(awaiting)


def python(*arguments, folder, **variables):
    own = re.compile(r"PERDURE_|TEMPORAL_|PYTEST_|.*_API_KEY$")
    env = {name: value for name, value in os.environ.items() if not own.match(name)} | variables
    return subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True)


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


@pytest.mark.timeout(300)
@each_page([page for page in PAGES if blocks(page, "python")])
async def test_the_code_of_a_page_runs_from_top_to_bottom(page, temporal, tmp_path):
    # A bare `Client.connect()` must find this test's Temporal, and never the developer's own.
    address, namespace = temporal.service_client.config.target_host, temporal.namespace
    done = python(__file__, page, folder=tmp_path, TEMPORAL_ADDRESS=address, TEMPORAL_NAMESPACE=namespace)
    assert done.returncode == 0, done.stdout + done.stderr


def test_blocks_share_names_may_await_or_start_a_loop_and_fail_at_their_line(tmp_path):
    sources = [
        "import asyncio\nfirst = await asyncio.sleep(0, 1)",
        'if __name__ == "__main__":\n    second = asyncio.run(asyncio.sleep(0, first + 1))',
        "await asyncio.sleep(0)\nraise SystemError(second)",
    ]
    page = tmp_path / "page.md"
    page.write_text("".join(f"```python\n{source}\n```\n" for source in sources))
    done = python(__file__, page, folder=tmp_path)
    assert done.returncode and 'page.md", line 11' in done.stderr and "SystemError: 2" in done.stderr


@each_page([page for page in PAGES if blocks(page, "py")])
def test_the_fragments_of_a_page_compile(page):
    for source in blocks(page, "py"):
        compiled(page, source)


@pytest.mark.timeout(300)
def test_the_tests_on_the_testing_page_pass_in_a_project_of_their_own(tmp_path):
    page = ROOT / "docs" / "testing.md"
    (conftest,) = (source for source in blocks(page, "py") if "pytest_plugins" in source)
    (tmp_path / "conftest.py").write_text(conftest)
    (tmp_path / "test_page.py").write_text("".join(blocks(page, "python")))
    done = python("-m", "pytest", "-q", f"--basetemp={tmp_path / 'tmp'}", folder=tmp_path)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page(PAGES)
def test_the_relative_links_of_a_page_resolve(page):
    def resolves(link):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or target.suffix != ".md" or anchor in anchors(target))

    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", read(page)))
    links = re.findall(r"\]\((?![a-z]+:)([^)\s]+)", prose)
    assert [link for link in links if not resolves(link)] == []


def reference(heading):
    """A section of the reference, and the second cell of each row by the names in its first."""
    text = read(ROOT / "docs" / "reference.md").partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", text, re.MULTILINE)
    return text, {name: second for first, second in rows for name in re.findall(r"`(\w+)`", first)}


@pytest.mark.parametrize(
    ("heading", "options"),
    [("Worker", WorkerOptions), ("Sending a message", SendOptions), ("Tool", ToolOptions)],
)
def test_the_reference_lists_exactly_the_options_that_exist(heading, options):
    assert reference(heading)[1].keys() == options.__annotations__.keys()


@pytest.mark.parametrize("settings", [Agent, RetryPolicy, TurnBudget, Approval])
def test_the_reference_gives_each_field_its_real_default(settings):
    _, cells = reference(settings.__name__)
    stated = {name: eval(cell.strip("`"), vars(perdure)) for name, cell in cells.items()}
    assert stated == {field.name: getattr(settings(), field.name) for field in dataclasses.fields(settings)}


def test_the_reference_names_every_error_and_environment_variable():
    exported = (value for value in vars(perdure).values() if inspect.isclass(value))
    errors = {kind.__name__ for kind in exported if issubclass(kind, PerdureError)}
    assert errors - set(re.findall(r"\w+", reference("Errors")[0])) == set()
    sources = " ".join(map(read, (ROOT / "perdure").rglob("*.py")))
    variables = set(re.findall(r"""["'](PERDURE_[A-Z_]+)["']""", sources))
    assert variables and variables - reference("Environment variables")[1].keys() == set()


if __name__ == "__main__":
    play(Path(sys.argv[1]))
