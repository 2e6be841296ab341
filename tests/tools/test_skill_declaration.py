import re

import pytest

from perdure.errors import ConfigurationError
from perdure.injection import Providers
from perdure.skills import Skill, SkillController, read_skills
from perdure.tools import tool

BODY = "# Café\n\nFirst.\n\n---\n\nname: not a key"
CLEAN = f"---\nname: refunds\ndescription: Refund a café order.\n---\n\n{BODY}\n"


def write(folder, content=CLEAN, **files):
    folder.mkdir(exist_ok=True)
    (folder / "SKILL.md").write_bytes(content.encode() if isinstance(content, str) else content)
    for name, code in files.items():
        (folder / f"{name}.py").write_text(code)
    return folder


def with_key(line):
    return CLEAN.replace("---\n", f"---\n{line}\n", 1)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("---\n", "--- \n", 2).rstrip(),
        CLEAN.replace("Refund a café", ">\n  Refund a\n  café"),
        with_key("license: MIT\nallowed-tools: Bash(git:*) Read\nmetadata:\n  version: 1.0\ntools:"),
    ],
)
def test_a_skill_reads_the_same_however_it_was_saved(tmp_path, content):
    skill = Skill.from_path(write(tmp_path, content))
    assert skill == Skill("refunds", "Refund a café order.", BODY, tmp_path)
    assert skill.text == BODY


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "front matter between"),
        ("---\nname: a\n", "front matter between"),
        ("---\n---\n", "must have the keys"),
        ("---\nname: a\n---\n", "no 'description'"),
        ("---\nname: ' '\ndescription: b\n---\n", "no 'name'"),
        ("---\nname: 404\ndescription: b\n---\n", "'name' must be text"),
        ("---\nname: a\ndescription: Use when: asked\n---\n", "line 3.*needs quotes"),
        (with_key("made: 2020-13-45"), "not valid YAML"),
        (with_key("tools: [shop.refund]"), "'module:attribute', not 'shop.refund'"),
        (with_key("tools: {a: b}"), "'module:attribute'"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_broken_skill_names_the_file_and_the_cause(tmp_path, content, cause):
    with pytest.raises(ConfigurationError, match=f"{re.escape(str(tmp_path / 'SKILL.md'))}.*{cause}"):
        read_skills(write(tmp_path, content))


def test_a_path_is_a_skill_its_file_or_a_folder_of_skills(tmp_path):
    with pytest.raises(ConfigurationError, match=r"no SKILL\.md"):
        read_skills(tmp_path)
    with pytest.raises(ConfigurationError, match="No such file"):
        read_skills(tmp_path / "a")
    first = write(tmp_path / "a")
    write(tmp_path / "b", CLEAN.replace("refunds", "returns"))
    assert read_skills(first) == read_skills(str(first / "SKILL.md"))
    assert [skill.name for skill in read_skills(tmp_path)] == ["refunds", "returns"]
    write(tmp_path / "c")
    with pytest.raises(ConfigurationError, match="Two skills are named 'refunds'"):
        read_skills(tmp_path)


def test_the_text_says_where_bundled_files_are(tmp_path):
    text = Skill.from_path(write(tmp_path, script="")).text
    assert text.startswith(BODY)
    assert text.endswith(str(tmp_path))


async def test_each_skill_imports_its_own_bundled_module(tmp_path):
    for name in "ab":
        code = "from .data import NAME\ndef who(): return NAME\nALL = [who]"
        write(tmp_path / name, with_key("tools: helpers:ALL"), helpers=code, data=f"NAME = {name!r}")
    tools = [each for name in "ab" for each in Skill.from_path(tmp_path / name).load_tools()]
    assert [await each.execute({}) for each in tools] == ["a", "b"]


async def test_tools_come_from_installed_modules_too(tmp_path):
    (dedent,) = Skill.from_path(write(tmp_path, with_key("tools:\n  - textwrap:dedent"))).load_tools()
    assert await dedent.execute({"text": "  a"}) == "a"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("", "no attribute 'run'"),
        ("run = 3", "not 3"),
        ("exit()", "SystemExit"),
    ],
)
def test_tools_are_imported_only_on_loading_and_a_failure_names_the_file(tmp_path, code, cause):
    skill = Skill.from_path(write(tmp_path, with_key("tools: [helpers:run]"), helpers=code))
    with pytest.raises(ConfigurationError, match=rf"SKILL\.md: cannot load the tool 'helpers:run'.*{cause}"):
        skill.load_tools()


class Billing(SkillController):
    instructions = """
        Be exact.
          Round nothing.
    """
    dependencies = {"currency": "EUR"}  # noqa: RUF012

    def __init__(self, rate):
        self.rate = rate

    @property
    def connection(self):
        raise AssertionError("Finding tools must not run properties.")

    @tool
    def price(self, amount: int, currency: str, shop: str):
        return f"{amount * self.rate} {currency} at {shop}"

    @tool
    def cancel(self): ...


async def test_a_controller_binds_its_tools_to_itself_and_its_dependencies():
    price, _ = Billing(2).get_tools()
    bound = price.bind(Providers({"currency": "USD", "shop": "Acme"}))
    assert await bound.execute({"amount": 3}) == "6 EUR at Acme"
    assert (Billing.name, Billing(2).get_instructions()) == ("Billing", "Be exact.\n  Round nothing.")


def test_a_subclass_inherits_adds_and_removes_tools():
    class Trial(Billing):
        cancel = None

        @tool
        def extend(self): ...

    assert [each.name for each in Trial(1).get_tools()] == ["price", "extend"]


async def test_tools_from_an_overridden_get_tools_get_the_dependencies_too():
    def symbol(currency: str):
        return currency

    class Extended(Billing):
        def get_tools(self):
            return [*super().get_tools(), symbol]

    *_, last = Extended(1).get_tools()
    assert (last.parameters["properties"], await last.execute({})) == ({}, "EUR")
