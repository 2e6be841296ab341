"""Draw the results as one chart: `python -m benchmarks.chart RESULTS.json OUT.svg`."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

from benchmarks.figures import Results, Run, middle, number
from benchmarks.systems import SYSTEMS

PANELS = [
    ("turns", "throughput", "Turns of 3 tool calls, 32 at once"),
    ("turns", "worker CPU a turn", "Worker CPU for such a turn"),
    ("long-turn", "time", "One turn of 100 tool calls"),
    ("long-turn", "history", "Temporal history of that turn"),
    ("start", "until ready", "Worker start"),
    ("start", "memory after it", "Worker memory after a turn"),
    ("crash", "time to finish", "From kill -9 to the turn's end"),
    ("crash", "side effects", "Times that the killed tool took effect"),
    ("stream.1", "median delay", "Median token delay, 1 stream"),
    ("stream.50", "median delay", "Median token delay, 50 streams"),
]
# A page's theme is unknown to an image, so these are mid tones that read on white and on black.
INK, OURS, OTHERS = "#737b86", "#2f81f7", "#8c959f"
PANEL, LABELS, BAR, ROW, HEADING, MARGIN = 430, 112, 220, 22, 48, 16


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def _panel(runs: Mapping[str, Sequence[Run]], name: str, title: str) -> Iterator[str]:
    medians = {system: middle(own, name) for system, own in runs.items()}
    largest = max((found for found in medians.values() if found), key=lambda found: found.value)
    yield _text(0, 14, title, 'font-size="15" font-weight="700"')
    yield _text(0, 31, f"{largest.better} is better", 'font-size="12"')
    shown = [system for system in runs if medians[system] or any(run.failure for run in runs[system])]
    for row, system in enumerate(shown):
        y, found, kind = HEADING + row * ROW, medians[system], SYSTEMS[system].kind
        style = f'fill="{OURS}" font-weight="700"' if kind == "ours" else ""
        yield _text(0, y + 4, SYSTEMS[system].title + ("*" if kind == "one process" else ""), style)
        width = max(BAR * found.value / (largest.value or 1), 1) if found else 0
        paint = {"ours": f'fill="{OURS}"', "floor": f'fill="none" stroke="{OTHERS}"'}.get(
            kind, f'fill="{OTHERS}"'
        )
        yield f'<rect x="{LABELS}" y="{y - 8}" width="{width:.1f}" height="15" rx="2" {paint}/>'
        label = f"{number(found.value)} {found.unit}" if found else "failed"
        yield _text(LABELS + width + 6, y + 4, label, style)


def chart(results: Results) -> str:
    wanted = [(results.of(workload), name, title) for workload, name, title in PANELS]
    panels = [
        (runs, name, title) for runs, name, title in wanted if any(middle(r, name) for r in runs.values())
    ]
    if not panels:
        raise ValueError("These results have none of the figures that the chart shows.")
    parts, y = [], MARGIN
    for pair in (panels[index : index + 2] for index in range(0, len(panels), 2)):
        for column, panel in enumerate(pair):
            parts += [f'<g transform="translate({MARGIN + column * PANEL} {y})">', *_panel(*panel), "</g>"]
        y += HEADING + ROW * max(len(runs) for runs, _, _ in pair) + 12
    about = "Medians on {cores} cores: {server} server, {store} store, {sizes} sizes.".format_map(
        results.setup
    )
    key = "* One process, without Temporal. Bare Temporal is the floor: it stores no conversation."
    parts += [
        _text(MARGIN, y + 4 + 17 * row, line, 'font-size="12"') for row, line in enumerate((about, key))
    ]
    width, height = 2 * PANEL + MARGIN, y + 21 + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img" font-family="system-ui, sans-serif" '
            f'font-size="13" fill="{INK}">',
            "<title>Perdure and its peers</title>",
            *parts,
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="what --json wrote")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    try:
        args.output.write_text(chart(Results.model_validate_json(args.results.read_bytes())))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
