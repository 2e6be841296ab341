"""The workloads by name. A name before a dot stands for its whole group."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import partial

from benchmarks.figures import Figure
from benchmarks.stack import Stack
from benchmarks.systems import PERDURE, SYSTEMS, System
from benchmarks.workloads import compared, own, scaling


@dataclass(frozen=True)
class Workload:
    """One measurement, and who takes part.

    Attributes:
        repeat: The default. It is 1 where a run takes many samples of its own, or counts bytes.
        peers_once: They take long, and vary little.
    """

    title: str
    measure: Callable[[Stack], Awaitable[list[Figure]]]
    systems: Collection[str] = (PERDURE.name,)
    repeat: int = 3
    peers_once: bool = False

    def runs(self, system: System, repeat: int | None) -> int:
        if system.name not in self.systems:
            return 0
        return 1 if self.peers_once and system != PERDURE else repeat or self.repeat


DURABLE = [name for name, system in SYSTEMS.items() if system.kind != "floor"]
WITH_HISTORY = [name for name in DURABLE if SYSTEMS[name].on_temporal]

DEFAULT = {
    "turns": Workload(
        "turns of 3 tool calls, 32 at once", partial(compared.turns, warm_up=32, measured=256), SYSTEMS, 5
    ),
    "long-turn": Workload("one turn of 100 tool calls of 2 KB", compared.long_turn, SYSTEMS, 5),
    "big-message": Workload(
        "an 800 KB message, then 100 tool calls", compared.big_message, WITH_HISTORY, 1, peers_once=True
    ),
    **{
        f"stream.{count}": Workload(
            f"token delay to another process, {count} at once of 50 tokens/s",
            partial(compared.streams, count=count, seconds=seconds),
            (PERDURE.name, "pydantic-ai"),
            peers_once=count == 200,
        )
        # Many streams take a while to start, and must last long enough to overlap.
        for count, seconds in ((1, 2), (50, 4), (200, 8))
    },
    "interrupt": Workload("a bare interrupt signal, until the turn has ended", own.interrupt, repeat=1),
    "crash": Workload("kill -9 in a tool, then a new worker", compared.crash, DURABLE, peers_once=True),
    "start": Workload("a worker's start and memory", compared.start, SYSTEMS),
    "old-session": Workload("a step late in a compacted session, against early", own.old_session, repeat=1),
    "stored": Workload("many stored sessions, against few", own.stored, repeat=1),
    "workers": Workload("three workers against one, with slots as the limit", own.workers, repeat=1),
}
WORKLOADS = {
    **DEFAULT,
    # By then Perdure's earlier workflows are completing, which a short run never sees.
    "sustained": Workload(
        "the same turns, after 2,000 of them",
        partial(compared.turns, warm_up=2000, measured=1000),
        (PERDURE.name, "openai-agents"),
    ),
    **{
        f"scaling.{name}": Workload(feature.title, feature.measure, repeat=1)
        for name, feature in scaling.FEATURES.items()
    },
}


def named(name: str) -> list[str]:
    return [each for each in WORKLOADS if name in (each, each.partition(".")[0])]
