"""Check an adapter against the model contract."""

import os
from dataclasses import dataclass

import httpx

from perdure.errors import ConfigurationError
from perdure.testing.recording import RecordingTransport, ReplayTransport
from perdure.testing.rules import RULES
from perdure.testing.trials import Factory, run_trials
from perdure.text import shorten


@dataclass(frozen=True)
class Verdict:
    """A rule that had nothing to judge is `skipped`, and counts as `ok`."""

    rule: str
    ok: bool
    skipped: bool = False
    detail: str = ""

    def __str__(self) -> str:
        mark = "skip" if self.skipped else "ok" if self.ok else "FAIL"
        return f"{mark:<5} {self.rule}" + (self.detail and f": {self.detail}")


@dataclass(frozen=True)
class Report:
    verdicts: list[Verdict]

    @property
    def failures(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if not verdict.ok]

    @property
    def ok(self) -> bool:
        return not self.failures

    def raise_for_failures(self) -> None:
        if not self.ok:
            raise AssertionError("\n".join(["The model breaks its contract.", *map(str, self.failures)]))

    def __str__(self) -> str:
        return "\n".join(map(str, self.verdicts))


async def check_model(
    factory: Factory,
    *,
    live: bool = False,
    recorded: str | os.PathLike[str] | None = None,
    record_to: str | os.PathLike[str] | None = None,
    transport: httpx.AsyncBaseTransport | None = None,
    expects_tool_calls: bool = True,
    timeout: float = 300,
) -> Report:
    """Make a text call, a tool call and its follow-up. Every other trial is played from their replies.

    Args:
        factory: Builds the adapter from an httpx transport.
        live: Call the real backend, three times.
        recorded: Play this recording in its place.
        record_to: Write the three exchanges here, for later use as `recorded`.
        transport: What carries live calls. By default, the network.
        expects_tool_calls: False skips the tool call and its follow-up.
        timeout: Seconds for each call.
    """
    if live == (recorded is not None):
        raise ConfigurationError("Pass either live=True or recorded=PATH.")
    backend = RecordingTransport(
        record_to, transport=transport if recorded is None else ReplayTransport(recorded)
    )
    trials = await run_trials(factory, backend, with_tools=expects_tool_calls, timeout=timeout)
    verdicts = []
    for name, rule in RULES.items():
        findings = list(rule(trials))
        fault = next(filter(None, findings), "")
        verdicts.append(Verdict(name, ok=not fault, skipped=not findings, detail=shorten(fault, 1000)))
    return Report(verdicts)
