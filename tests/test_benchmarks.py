import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parent.parent


def run(*arguments: object) -> str:
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_benchmark_measures_perdure_and_draws_its_chart(tmp_path: Path) -> None:
    results, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    printed = run("benchmarks", "--quick", "--systems", "perdure", "--only", "turns", "--json", results)
    assert "throughput (turns/s)" in printed
    run("benchmarks.chart", results, chart)
    assert "Perdure" in ElementTree.parse(chart).getroot().itertext()
