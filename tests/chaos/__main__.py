"""Run turns under faults. Check that no tool ran twice, nothing was lost or garbled, and nothing is stuck."""

import argparse
import asyncio
import logging
import sys
import tempfile
from pathlib import Path

from temporalio.runtime import Runtime, TelemetryConfig

from chaos import campaign
from chaos.faults import KINDS


def listed(counts):
    return ", ".join(f"{kind} {count}" for kind, count in sorted(counts.items()) if count) or "none"


def show(report):
    verdict = report.verdict
    print(f"  {report.turns} turns and {report.bodies} tool bodies in {report.seconds:.0f} s")
    print(f"  faults: {listed(report.faults)}")
    print(f"  endings: {listed(verdict.endings)}")
    print(f"  tool results: {listed(verdict.results)}")
    print(f"  unknown outcomes: {listed(verdict.unknown)}")
    print(f"  longest silence of a session: {report.longest_silence:.1f} s")
    print(f"  violations: {len(verdict.violations)}", *verdict.violations, sep="\n    ", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--store", choices=["sqlite", "postgres", "both"], default="both")
    parser.add_argument("--turns", type=int, default=1000, help="at least this many for each store")
    parser.add_argument("--faults", nargs="*", choices=KINDS, default=KINDS, help="by default, all")
    parser.add_argument("--no-claim", action="store_true", help="turn the claim off, to see the check fail")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep logs and side effects in here")
    options = parser.parse_args()
    # Perdure's clients and Temporal's warn of every outage.
    logging.getLogger("perdure").setLevel(logging.ERROR)
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=None)))
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    failed = False
    with tempfile.TemporaryDirectory(prefix="perdure-chaos-") as scratch:
        for store in ["sqlite", "postgres"] if options.store == "both" else [options.store]:
            folder = Path(tempfile.mkdtemp(prefix=f"{store}-", dir=options.keep or scratch)).absolute()
            print(f"{store}, seed {options.seed}", flush=True)
            report = asyncio.run(
                campaign.run(
                    folder,
                    store,
                    options.seed,
                    options.turns,
                    kinds=options.faults,
                    claim=not options.no_claim,
                )
            )
            show(report)
            failed |= bool(report.verdict.violations)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
