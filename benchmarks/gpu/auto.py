"""``workers="auto"`` on all of the machine's cores, beside a sweep of fixed counts."""

from importlib.util import find_spec

from benchmarks.harness import Figure, Row, Target, markdown
from benchmarks.tuning.cases import Options, measure

BEST = "best fixed count"


def main(device: str) -> None:
    options = Options(5, 6, 0.4) if device == "cuda" else Options(1, 1, 0.1)
    result = measure("cpu" if find_spec("skimage") else "heavy", options)
    fixed = Figure(BEST, f"{result['best']} workers", result["fixed"])
    auto = Figure("stoker", f"auto chose {', '.join(map(str, result['chosen']))}", result["auto"])
    print(markdown([Row(result["title"], "batches/s", Target(BEST, 0.95), [fixed], [auto])]))
    print("\nThe sweep:", ", ".join(f"{rate:.0f} ({count})" for count, rate in result["sweep"].items()))
