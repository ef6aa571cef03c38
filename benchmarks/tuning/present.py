"""The results as tables and a plot, and the simulator's answer for the same workloads."""

import dataclasses
import statistics
from pathlib import Path

from benchmarks.tuning import workloads
from tests.tuning.simulator import Machine, Simulation

median = statistics.median
LEAST_CPU = 0.0006


def tables(results: dict[str, dict]) -> str:
    lines = [
        "| workload | best fixed count | its batches/s | auto chose | settled (target 95%) | whole run (target 90%) |",
        "|---|---|---|---|---|---|",
    ]
    for result in results.values():
        if "sweep" in result:
            best = f"{result['best_before']}, then {result['best']}" if "best_before" in result else result["best"]
            lines.append(
                f"| {result['title']} | {best} | {median(result['fixed']):,.0f} | {_span(result['chosen'])} "
                f"| {median(result['settled']):.0%} | {median(result['whole']):.0%} |"
            )
    if io := results.get("io"):
        ours, theirs = median(io["auto"]), median(io["torch"])
        lines += [
            "",
            f"I/O-bound: {ours:,.0f} batches/s against torch's {theirs:.3g} with a worker for each core: "
            f"{ours / theirs:.0f}x (target 4x). With {io['torch_best']} workers set by hand, "
            f"torch gives {median(io['torch_at_best']):,.0f}.",
        ]
    if slow := results.get("trainer"):
        lines += [
            "",
            f"Slow trainer: it waited {median(slow['waited']):.2%} of the time on {_span(slow['chosen'])} workers; "
            f"the fewest that keep it under 1% are {slow['fewest']}.",
        ]
    return "\n".join([*lines, "", *_simulated(results)])


def _span(counts: list[int]) -> str:
    return str(counts[0]) if len(set(counts)) == 1 else f"{min(counts)} to {max(counts)}"


def _machine(name: str, sweep: dict[str, float]) -> Machine:
    """The model knows the real run with one worker and the dataset's definition, and nothing else."""
    task = 1 / sweep["1"]
    if name in ("cpu", "ranks"):
        return Machine(cpu=task, ranks=2 if name == "ranks" else 1, spread=0.05)
    waiting = Machine(cpu=LEAST_CPU, io=task - LEAST_CPU, spread=0.02, batch_bytes=1000)
    if name == "io":
        return waiting
    return dataclasses.replace(waiting, queue_depth=workloads.DISK_DEPTH, collapse=workloads.DISK_COLLAPSE)


def _simulated(results: dict[str, dict]) -> list[str]:
    lines = [
        "| workload | simulator's error over the sweep, median | worst | auto chose, simulated | real |",
        "|---|---|---|---|---|",
    ]
    for name in (name for name in ("cpu", "io", "contended") if name in results):
        sweep = results[name]["sweep"]
        machine, errors = _machine(name, sweep), []
        for count, real in sweep.items():
            simulation = Simulation(machine, int(count))
            simulation.run(1)
            errors.append(abs(simulation.run(5).rate / real - 1))
        lines.append(
            f"| {results[name]['title']} | {median(errors):.0%} | {max(errors):.0%} "
            f"| {Simulation(machine).run(30).workers} | {_span(results[name]['chosen'])} |"
        )
    return lines


def plot(results: dict[str, dict], path: Path) -> None:
    from matplotlib.figure import Figure

    swept = [result for result in results.values() if "sweep" in result and "best_before" not in result]
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    panels = figure.subplots(2, 3).ravel()
    for axes, result in zip(panels, swept, strict=False):
        sweep = result["sweep"]
        axes.plot([int(count) for count in sweep], list(sweep.values()), "o-", color="0.5", ms=3, label="fixed count")
        axes.plot(result["chosen"], result["auto"], "*", color="tab:red", ms=10, label='"auto", settled (each run)')
        axes.set_xscale("symlog", linthresh=1, base=2)
        ticks = [0, 1, 4, 16, 64, 256]
        axes.set_xticks(ticks, map(str, ticks))
        axes.set(xlabel="workers", ylabel="batches/s", ylim=(0, 1.15 * max(*sweep.values(), *result["auto"])))
        axes.set_title(result["title"], fontsize=10)
    for axes in panels[len(swept) :]:
        axes.axis("off")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=90)
