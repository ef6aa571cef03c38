"""Run every GPU test and benchmark in under 10 minutes, and write the figures into docs/performance.md."""

import argparse
import os
import sys
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu.processes import run
from benchmarks.harness import machine
from benchmarks.page import PAGE, ROOT, blocks, rewrite

BUDGETS = {"memory": 60, "arrival": 65, "resnet": 90, "share": 40, "auto": 95, "tests": 220}
"""Seconds. What a part leaves goes to the next, so the least certain is last. The first pays for finding the card."""
REHEARSAL_SLACK = 3
NEEDS = {"resnet": ("torchvision", "PIL")}
PROBE = """
import torch
assert torch.cuda.is_available(), "torch finds no CUDA device"
assert torch.ones(1, device="cuda").item() == 1
print(f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}")
"""


def find_card() -> str:
    """NVML is asked first, since it answers at once."""
    try:
        import pynvml

        pynvml.nvmlInit()
        driver = os.fsdecode(pynvml.nvmlSystemGetDriverVersion())
    except Exception as error:
        problem = f"NVML, from the package nvidia-ml-py, says: {error}"
    else:
        probe = run(["-c", PROBE], 90)
        if not probe.failure:
            peers = [name for name in ("jax", "torch_geometric", "lightning", "numba") if find_spec(name)]
            versions = [f"{name} {metadata.version(name)}" for name in peers]
            return ", ".join([probe.output.strip(), f"driver {driver}", *versions])
        problem = f"torch's first use of it {probe.failure}:\n{probe.errors}"
    sys.exit(
        f"There is no usable GPU, so nothing was run or written. {problem}\nTo try it on the CPU, pass --rehearse."
    )


def measure(part: str, device: str, seconds: float) -> tuple[str, bool]:
    """The part's text, and whether it failed. What it printed before a failure is kept."""
    if missing := [name for name in NEEDS.get(part, ()) if not find_spec(name)]:
        return f"Skipped: needs {' and '.join(missing)}.", False
    call = f"from benchmarks.gpu.{part} import main; main({device!r})"
    done = run(["-u", "-c", call], seconds, show_errors=True)
    return done.output + (f"\n**This part {done.failure}.**" if done.failure else ""), bool(done.failure)


def main() -> int:
    deadline = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--part", nargs="+", action="extend", choices=list(BUDGETS), help="default: all")
    parser.add_argument("--page", type=Path, metavar="FILE", help="write here; a new file starts as a copy of the page")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at a tiny size, and write nothing")
    args, failed = parser.parse_args(), []
    paths = [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    device, platforms, card = ("cpu", "cpu", "A rehearsal") if args.rehearse else ("cuda", "cuda,cpu", find_card())
    os.environ["JAX_PLATFORMS"] = platforms
    page, parts = args.page or PAGE, [part for part in BUDGETS if part in (args.part or BUDGETS)]
    if not args.rehearse:
        if not page.exists():
            page.parent.mkdir(parents=True, exist_ok=True)
            page.write_text(PAGE.read_text())
        if {f"gpu --part {part}" for part in parts} - blocks(page).keys():
            parser.error(f"{page} lacks the marks of {PAGE.name}: name a copy of that page, or a new file")
    # Fewer parts share the whole time.
    stretch = sum(BUDGETS.values()) / sum(map(BUDGETS.get, parts)) * (REHEARSAL_SLACK if args.rehearse else 1)
    for part in parts:
        began, deadline = time.monotonic(), deadline + stretch * BUDGETS[part]
        text, has_failed = measure(part, device, deadline - began)
        text = f"{text.strip()}\n\n{card}, {machine()}, {time.strftime('%Y-%m-%d')}"
        print(f"\n## {part}, {time.monotonic() - began:.0f} s\n\n{text}", flush=True)
        if not args.rehearse:
            rewrite(page, f"gpu --part {part}", text)
        if has_failed:
            failed.append(part)
    print(f"\nThese parts failed: {', '.join(failed)}." if failed else "\nNo part failed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
