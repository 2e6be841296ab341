"""Run Perdure and its peers in turn, on the same scripted model, and print medians and ratios."""

import argparse
import asyncio
import os
import platform
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import uvloop

from benchmarks import environments
from benchmarks.figures import Results, Run, number
from benchmarks.report import report
from benchmarks.stack import ROOT, Options, fresh_stack
from benchmarks.systems import PERDURE, SYSTEMS, System
from benchmarks.workloads import DEFAULT, WORKLOADS, named
from perdure.cli.running import until_stopped


def parse() -> argparse.Namespace:
    def names(expand: Callable[[str], list[str]]) -> Callable[[str], list[str]]:
        def read(text: str) -> list[str]:
            if unknown := [name for name in text.split(",") if not expand(name)]:
                raise argparse.ArgumentTypeError(f"there is no {unknown[0]!r}; --help lists the names")
            return list(dict.fromkeys(each for name in text.split(",") for each in expand(name)))

        return read

    listing = "\n".join(f"  {name:20}{workload.title}" for name, workload in WORKLOADS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"systems: {', '.join(SYSTEMS)}\n\nworkloads (stream and scaling name groups):\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, systems = parser.add_argument, names(lambda name: [name] if name in SYSTEMS else [])
    add(
        "--only",
        type=names(named),
        default=[*DEFAULT],
        metavar="WORKLOAD,...",
        help="default: all but sustained and scaling",
    )
    add("--systems", type=systems, default=[*SYSTEMS], metavar="NAME,...", help="default: all")
    add("--repeat", type=int, metavar="N", help="default: 3 or 5, or 1 where a run takes its own samples")
    add(
        "--quick", action="store_true", help="tiny sizes, once: it shows that all works, and measures nothing"
    )
    add("--store", choices=("sqlite", "postgres"), default="sqlite", help="Perdure's store")
    add("--server", choices=("tuned", "stock"), default="tuned", help="Temporal's settings, for all systems")
    add("--json", type=Path, metavar="FILE", help="keep every run's figures here")
    add("--time-limit", type=float, default=300, metavar="SECONDS", help="for one run (default: 300)")
    add(
        "--wrap-worker",
        default="",
        metavar="COMMAND",
        help="put before Perdure's worker, such as 'py-spy record -o {workload}.svg --'",
    )
    args = parser.parse_args()
    if args.repeat is not None and args.repeat < 1:
        parser.error("--repeat must be 1 or more")
    if not schedule(args):
        parser.error("none of these systems runs any of these workloads")
    return args


def schedule(args: argparse.Namespace) -> list[tuple[str, System]]:
    """Repeats are interleaved, so that a slow spell of the machine falls on all systems alike."""
    repeat, plan = args.repeat or (1 if args.quick else None), []
    for name in args.only:
        runs = {SYSTEMS[system]: WORKLOADS[name].runs(SYSTEMS[system], repeat) for system in args.systems}
        plan += [(name, system) for lap in range(max(runs.values())) for system in runs if lap < runs[system]]
    return plan


@contextmanager
def stores(kind: str) -> Iterator[Callable[[], str | None]]:
    """Gives the address of an empty store at each call."""
    if kind == "sqlite":
        yield lambda: None
        return
    sys.path.append(str(ROOT / "tests"))
    from support.postgres import any_postgres, with_new_schema

    with any_postgres() as url:
        yield lambda: with_new_schema(url)


async def measure(name: str, system: System, options: Options, time_limit: float) -> Run:
    figures, failure, began = [], None, time.perf_counter()
    try:
        async with fresh_stack(system, options) as stack, asyncio.timeout(time_limit):
            figures = await WORKLOADS[name].measure(stack)
    except TimeoutError:
        failure = f"not finished after {time_limit:g} s"
    except Exception as error:
        failure = " ".join(f"{type(error).__name__}: {error}".removeprefix("Failed: ").split())[:300]
    seconds = time.perf_counter() - began
    return Run(workload=name, system=system.name, seconds=seconds, figures=figures, failure=failure)


async def measure_all(
    args: argparse.Namespace, results: Results, new_store: Callable[[], str | None]
) -> None:
    for name, system in schedule(args):
        print(f"{name}, {system.title}: ", end="", file=sys.stderr, flush=True)
        wrapper = shlex.split(args.wrap_worker.replace("{workload}", name))
        run = await measure(
            name, system, Options(args.quick, args.server, new_store(), wrapper), args.time_limit
        )
        outcome = run.failure or f"{number(run.figures[0].value)} {run.figures[0].unit}"
        print(f"{outcome} (took {run.seconds:.0f} s)", file=sys.stderr)
        results.runs.append(run)
        if args.json:
            args.json.write_text(results.model_dump_json(indent=1))


def main() -> int:
    """Fails if Perdure did. A peer's failure is a result."""
    args = parse()
    used = dict.fromkeys(system.name for _, system in schedule(args))
    setup = {
        "server": args.server,
        "store": args.store,
        "sizes": "quick" if args.quick else "full",
        "cores": os.cpu_count(),
        "load before": round(os.getloadavg()[0], 1),
        "machine": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "packages": {name: environments.versions(name) for name in used},
    }
    results = Results(setup=setup, titles={name: WORKLOADS[name].title for name in args.only})
    with stores(args.store) as new_store:
        stopped = uvloop.run(until_stopped(measure_all(args, results, new_store)))
    print(report(results))
    return int(stopped or any(run.failure for run in results.runs if run.system == PERDURE.name))


if __name__ == "__main__":
    sys.exit(main())
