"""A virtual environment for each peer, made when it is first needed and then kept in the user's cache."""

import re
import subprocess
import sys
from functools import cache
from importlib.metadata import distributions, version
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

_LOOP, _TEMPORAL, _OPENAI = "uvloop==0.24.0", "temporalio==1.38.0", "openai==3.77.0"

REQUIREMENTS = {
    "pydantic-ai": ["pydantic-ai-slim[openai,temporal]==2.85.0", _OPENAI, _TEMPORAL, _LOOP],
    # It does not work with openai 3.20 or later.
    "openai-agents": [
        "temporalio-openai-agents==1.1.0",
        "openai-agents==0.22.3",
        "openai==3.19.2",
        _TEMPORAL,
        _LOOP,
    ],
    "langgraph": [
        "langgraph==1.3.6",
        "langgraph-checkpoint-sqlite==3.2.0",
        "langchain==1.7.1",
        "langchain-openai==1.8.11",
        _OPENAI,
        _LOOP,
    ],
    "dbos": ["dbos==3.9.0", "pydantic-ai-slim[openai,dbos]==2.85.0", _OPENAI, _LOOP],
    "floor": [_TEMPORAL, _LOOP],
}


@cache
def _environment(system: str) -> Path:
    folder = user_cache_path("perdure") / "benchmarks" / f"{system}-{sys.implementation.cache_tag}"
    folder.mkdir(parents=True, exist_ok=True)
    installed, requirements = folder / "installed", REQUIREMENTS[system]
    with FileLock(folder / "lock"):
        if not installed.exists() or installed.read_text().split() != requirements:
            print(f"Installing {system} into {folder} (once)...", file=sys.stderr, flush=True)
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", *requirements], check=True)
            installed.write_text("\n".join(requirements))
    return folder


def python_for(system: str) -> str:
    """Perdure runs in the environment that runs the benchmark."""
    return str(_environment(system) / "bin/python") if system in REQUIREMENTS else sys.executable


def versions(system: str) -> dict[str, str]:
    """Of its main packages, as they are installed."""
    if system not in REQUIREMENTS:
        return {name: version(name) for name in ("perdure", "temporalio", "uvloop")}
    names = {re.split(r"[\[=]", requirement)[0] for requirement in REQUIREMENTS[system]}
    found = distributions(path=list(map(str, _environment(system).glob("lib/*/site-packages"))))
    return {each.name: each.version for each in found if each.name.lower().replace("_", "-") in names}
