import sys

import pytest

from perdure import ConfigurationError
from perdure.cli.loading import load_worker

APP = """
from perdure import Agent, AgentGroup, Worker
from perdure.testing import ScriptedModel

one, two = (Agent(name, model=ScriptedModel([])) for name in ("one", "two"))
both = [one, two]
group = AgentGroup(one, [two])
ready = Worker(one, two, store="sqlite:///own.db", drain_seconds=7, max_model_calls=3)
mixed = [one, "two"]
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    files = {
        "my_app.py": APP,
        "src/my_package/__init__.py": "",
        "src/my_package/base.py": APP,
        "src/my_package/main.py": "from .base import one",
        "my_broken.py": "import json\njson.loads('{')",
        "my_needy.py": "import my_missing_dependency",
        "json.py": APP,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("targets", "names"),
    [
        (["my_app:one"], ["one"]),
        (["my_app.py:one", "./my_app.py:two"], ["one", "two"]),
        (["my_app:both"], ["one", "two"]),
        (["my_app:group"], ["one"]),
        (["my_app:ready"], ["one", "two"]),
        (["src/my_package/main.py:one"], ["one"]),
    ],
)
def test_agents_load_from_modules_and_files(targets, names):
    assert load_worker(targets).agent_names == names


def test_flags_replace_only_their_own_options_of_a_ready_worker():
    worker = load_worker(["my_app:ready"], drain_seconds=1)
    assert (worker.store, worker.options) == ("sqlite:///own.db", {"drain_seconds": 1, "max_model_calls": 3})


@pytest.mark.parametrize(
    ("targets", "cause"),
    [
        (["my_app"], "is not MODULE:ATTR"),
        (["my_app:"], "is not MODULE:ATTR"),
        (["my_absent.sub:one"], "There is no module 'my_absent.sub'"),
        (["my_absent.py:one"], "There is no file"),
        (["my_app:three"], "has no 'three'. Its agents: one, two, group"),
        (["my_app:mixed"], "Found: str"),
        (["my_app:ready", "my_app:one"], "must be the only"),
        (["my_app:both", "my_app:one"], "duplicate agent name"),
        (["my_broken:one"], r"my_broken.py:2: JSONDecodeError"),
        (["my_needy:one"], "my_needy.py:1: ModuleNotFoundError: No module named 'my_missing_dependency'"),
        (["json.py:one"], "Another module is already named 'json'"),
    ],
)
def test_a_bad_target_names_its_cause(targets, cause):
    with pytest.raises(ConfigurationError, match=cause):
        load_worker(targets)
