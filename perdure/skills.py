"""Skills: folders that a model loads when it needs them, and classes that are always on."""

import hashlib
import importlib
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any, Self

import yaml

from perdure.errors import ConfigurationError
from perdure.injection import Providers
from perdure.tools import Tool, as_tool

SKILL_FILE = "SKILL.md"

_FRONT_MATTER = re.compile(r"(\s*)---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
_REFERENCE = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


@dataclass(frozen=True)
class Skill:
    """Instructions, and perhaps tools, that stay out of the prompt until the model loads them.

    Attributes:
        path: The skill's folder.
        tools: Where its tools are, each as `module:attribute`.
    """

    name: str
    description: str
    body: str
    path: Path | None = None
    tools: tuple[str, ...] = ()

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Self:
        """Read a skill's folder or its `SKILL.md`. No code is imported."""
        file = Path(path).expanduser().absolute()
        if file.is_dir():
            file /= SKILL_FILE
        header, body = _read(file)
        name, description = (_text(header, key, file) for key in ("name", "description"))
        return cls(name, description, body, file.parent, _references(header.get("tools") or [], file))

    @property
    def text(self) -> str:
        """What `load_skill` returns."""
        if self.path and any(file.name != SKILL_FILE for file in self.path.glob("[!._]*")):
            return f"{self.body}\n\nThe files that this skill mentions are in {self.path}"
        return self.body

    def load_tools(self) -> list[Tool]:
        """Import the skill's tools, which runs their modules' code."""
        tools = []
        for reference in self.tools:
            try:
                found = pkgutil.resolve_name(self._package_of(reference) + reference)
                for each in found if isinstance(found, list | tuple) else [found]:
                    tools.append(as_tool(each))
                    tools[-1].check()
            except (Exception, SystemExit) as error:
                where = self.path / SKILL_FILE if self.path else f"Skill {self.name!r}"
                raise ConfigurationError(
                    f"{where}: cannot load the tool {reference!r}: {type(error).__name__}: {error}"
                ) from error
        return tools

    def _package_of(self, reference: str) -> str:
        """A bundled module gets a package of its own, so that two skills can each have a `tools.py`."""
        folder = str(self.path)
        importlib.invalidate_caches()
        top = re.split("[.:]", reference)[0]
        if not self.path or folder in sys.path or not PathFinder.find_spec(top, [folder]):
            return ""
        package = f"_perdure_skill_{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}"
        spec = ModuleSpec(package, None)
        spec.submodule_search_locations = [folder]
        sys.modules.setdefault(package, module_from_spec(spec))
        return f"{package}."


def _read(file: Path) -> tuple[dict[Any, Any], str]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigurationError(f"{file}: cannot read the skill: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ConfigurationError(f"{file}: not UTF-8 (at byte {error.start}). Save it as UTF-8.") from None
    parts = _FRONT_MATTER.match(text)
    if not parts:
        raise ConfigurationError(f"{file}: it must start with YAML front matter between two '---' lines.")
    try:
        header = yaml.safe_load(parts[2])
    except yaml.MarkedYAMLError as error:
        line = parts[1].count("\n") + 2 + (error.problem_mark.line if error.problem_mark else 0)
        raise ConfigurationError(
            f"{file}, line {line}: the front matter is not valid YAML: {error.problem}. "
            "Put a plain space after each key's colon. A value that holds ': ' needs quotes."
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigurationError(f"{file}: the front matter is not valid YAML: {cause}.") from None
    if not isinstance(header, dict):
        raise ConfigurationError(f"{file}: the front matter must have the keys 'name' and 'description'.")
    return header, parts[3].strip()


def _text(header: dict[Any, Any], key: str, file: Path) -> str:
    value = header.get(key)
    if value is not None and not isinstance(value, str):
        raise ConfigurationError(f"{file}: {key!r} must be text, not {value!r}. Put it in quotes.")
    if not value or not value.strip():
        raise ConfigurationError(f"{file}: the front matter has no {key!r}.")
    return " ".join(value.split())  # The prompt gives each skill one line.


def _references(value: Any, file: Path) -> tuple[str, ...]:
    entries = value.replace(",", " ").split() if isinstance(value, str) else value
    for entry in entries if isinstance(entries, list) else [entries]:
        if not (isinstance(entry, str) and _REFERENCE.fullmatch(entry)):
            raise ConfigurationError(f"{file}: each of 'tools' must be 'module:attribute', not {entry!r}.")
    return tuple(dict.fromkeys(entries))


def read_skills(path: str | os.PathLike[str]) -> list[Skill]:
    """Read a skill's folder, its `SKILL.md`, or a folder of skill folders."""
    root = Path(path).expanduser()
    if not root.is_dir() or (root / SKILL_FILE).exists():
        return [Skill.from_path(root)]
    skills: dict[str, Skill] = {}
    for skill in map(Skill.from_path, sorted(root.glob(f"*/{SKILL_FILE}"))):
        if (first := skills.setdefault(skill.name, skill)) is not skill:
            raise ConfigurationError(f"Two skills are named {skill.name!r}: {first.path} and {skill.path}.")
    if not skills:
        raise ConfigurationError(f"{root}: there is no {SKILL_FILE} in it or in a folder directly under it.")
    return list(skills.values())


def _with_dependencies(get_tools: Callable[..., Any]) -> Callable[..., Sequence[Tool | Callable[..., Any]]]:
    @wraps(get_tools)
    def bound(skill: "SkillController") -> list[Tool]:
        providers = Providers(skill.dependencies)
        return [as_tool(each).with_providers(providers) for each in get_tools(skill)]

    return bound


class SkillController:
    """Instructions and `@tool` methods that an agent always has.

    One instance serves every session of a worker, so what belongs to a session goes in `ctx.state`.

    Attributes:
        name: By default the name of the class.
        dependencies: Providers by parameter name, for this skill's tools.
    """

    name: str = ""
    description: str = ""
    instructions: str = ""
    dependencies: Mapping[str, Any] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not cls.name:
            cls.name = cls.__name__
        # An override gets the dependencies too, or the model could write those parameters.
        if "get_tools" in vars(cls):
            cls.get_tools = _with_dependencies(cls.get_tools)  # type: ignore[method-assign]

    @_with_dependencies
    def get_tools(self) -> Sequence[Tool | Callable[..., Any]]:
        """The tools among the attributes, in the order of their definition."""
        holders = (*reversed(type(self).__mro__), self)
        names = dict.fromkeys(name for holder in holders for name in vars(holder))
        # A static look comes first, so that no property runs.
        return [getattr(self, n) for n in names if isinstance(inspect.getattr_static(self, n), Tool)]

    def get_instructions(self) -> str:
        return inspect.cleandoc(self.instructions)
