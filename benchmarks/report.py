"""Medians and ratios, as Markdown tables that also read well in a terminal."""

from collections.abc import Iterator, Mapping, Sequence

from benchmarks.figures import Figure, Results, Run, middle, number, samples
from benchmarks.systems import PERDURE, SYSTEMS

RIVALS = {"vs best on Temporal": ("temporal",), "vs best of all": ("temporal", "one process")}
KEY = "Medians, with the range over repeats. A ratio above 1 favours Perdure. Bare Temporal is in neither."


def report(results: Results) -> str:
    lines = [
        ", ".join(f"{name}: {value}" for name, value in results.setup.items() if name != "packages"),
        KEY,
    ]
    for workload, title in results.titles.items():
        if runs := results.of(workload):
            lines += ["", f"{workload}: {title}", "", *_table(runs), *_failures(runs)]
    return "\n".join(lines)


def _table(runs: Mapping[str, Sequence[Run]]) -> Iterator[str]:
    units = {each.name: each.unit for own in runs.values() for run in own for each in run.figures}
    rivals = RIVALS if PERDURE.name in runs and len(runs) > 1 else {}
    rows = [["", *(SYSTEMS[system].title for system in runs), *rivals]]
    for name, unit in units.items():
        medians = {system: found for system, own in runs.items() if (found := middle(own, name))}
        cells = [_cell(own, name) for own in runs.values()]
        label = f"{name} ({unit})" if unit not in ("", "x") else name
        rows.append([label, *cells, *(advantage(medians, kinds) for kinds in rivals.values())])
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows if units else ():
        yield f"| {' | '.join(map(str.ljust, row, widths))} |"


def _cell(runs: Sequence[Run], name: str) -> str:
    if not (found := middle(runs, name)):
        return "failed" if any(run.failure for run in runs) else "-"
    text, values = number(found.value), [each.value for each in samples(runs, name)]
    low, high = number(min(values)), number(max(values))
    if found.sides:
        return f"{text}x: {' -> '.join(map(number, found.sides))} {found.sides_unit}"
    return text if low == high else f"{text} ({low}-{high})"


def advantage(medians: Mapping[str, Figure], kinds: Sequence[str]) -> str:
    ours = medians.get(PERDURE.name)
    theirs = [found.value for system, found in medians.items() if SYSTEMS[system].kind in kinds]
    if not (ours and ours.better and ours.value and theirs):
        return "-"
    return f"{ours.value / max(theirs) if ours.better == 'higher' else min(theirs) / ours.value:.2f}x"


def _failures(runs: Mapping[str, Sequence[Run]]) -> Iterator[str]:
    for system, own in runs.items():
        if failures := [run.failure for run in own if run.failure]:
            reasons = "; ".join(dict.fromkeys(failures))
            yield f"\n{SYSTEMS[system].title} FAILED in {len(failures)} of {len(own)} runs: {reasons}"
