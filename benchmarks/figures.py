"""What a measurement gives, and the file that keeps it."""

from collections.abc import Sequence
from statistics import median
from typing import Any, Literal

from pydantic import BaseModel


class Figure(BaseModel, frozen=True):
    """One measured value.

    Attributes:
        better: None for a figure that describes the run, and ranks nothing.
        sides: For a ratio, the two amounts that it compares, in `sides_unit`.
    """

    name: str
    value: float
    unit: str
    better: Literal["lower", "higher"] | None = "lower"
    sides: tuple[float, float] | None = None
    sides_unit: str = ""


def figure(name: str, value: float, unit: str, better: Literal["lower", "higher"] | None = "lower") -> Figure:
    return Figure(name=name, value=value, unit=unit, better=better)


def growth(name: str, before: float, after: float, unit: str = "ms") -> Figure:
    return Figure(
        name=name, value=after / before, unit="x", better=None, sides=(before, after), sides_unit=unit
    )


class Run(BaseModel):
    workload: str
    system: str
    seconds: float
    figures: list[Figure] = []
    failure: str | None = None


class Results(BaseModel):
    setup: dict[str, Any]
    titles: dict[str, str]
    runs: list[Run] = []

    def of(self, workload: str) -> dict[str, list[Run]]:
        """Each system's runs."""
        found: dict[str, list[Run]] = {}
        for run in self.runs:
            if run.workload == workload:
                found.setdefault(run.system, []).append(run)
        return found


def samples(runs: Sequence[Run], name: str) -> list[Figure]:
    return [each for run in runs for each in run.figures if each.name == name]


def middle(runs: Sequence[Run], name: str) -> Figure | None:
    """The median over the runs that gave this figure."""
    if not (found := samples(runs, name)):
        return None
    sides = tuple(map(median, zip(*(each.sides for each in found if each.sides), strict=True)))
    return found[0].model_copy(update={"value": median(f.value for f in found), "sides": sides or None})


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
