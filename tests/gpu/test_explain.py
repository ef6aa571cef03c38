"""One script under ``stoker explain``, on the card and on a pretended one. A rehearsal pretends both times."""

import json

import pytest

from tests.support import run_script

MIB = 1 << 20
WEIGHTS = 4 * 64 * MIB
WORKSPACES = 96 * MIB
"""cuBLAS takes up to 32 MiB of torch's memory for each thread that multiplies, which the pretence leaves out."""
TRAIN = """
import json, pathlib, torch
from stoker.system import nvml

def card():
    found = [gpu for gpu in nvml.gpus() if gpu.ordinal == 0]
    return sum(gpu.used for gpu in found), sum(each.used or 0 for gpu in found for each in gpu.holders)

before = card()
model = torch.nn.Sequential(*[torch.nn.Linear(4096, 4096, bias=False) for _ in range(4)]).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)
for _ in range(3):
    optimizer.zero_grad()
    loss = model(torch.ones(16, 4096).cuda()).square().mean()
    loss.backward()
    optimizer.step()
    loss.item()
used, listed = (now - then for now, then in zip(card(), before))
live, peak, reserved = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved()
pathlib.Path("own.json").write_text(json.dumps(dict(used=used, listed=listed, live=live, peak=peak, reserved=reserved)))
"""
PRETEND = ("--pretend-gpu", "16GB")


def explain(folder, *flags):
    """The report, and the figures that the script read from torch and NVML."""
    (folder / "train.py").write_text(TRAIN)
    command = "import sys; from stoker.cli.main import main; sys.exit(main())"
    run_script(folder, command, "explain", *flags, "--json", "report.json", "train.py")
    return [json.loads((folder / name).read_text()) for name in ("report.json", "own.json")]


@pytest.mark.gpu
def test_explain_and_its_pretence_agree_with_the_card(tmp_path, rehearsable_device):
    on_gpu = rehearsable_device == "cuda"
    real, card = explain(tmp_path, *(() if on_gpu else PRETEND))
    pretended, untouched = explain(tmp_path, *PRETEND)
    print(card, real["now"], real["peak"], pretended["now"], pretended["peak"], sep="\n")
    for report in (real, pretended):
        assert sum(line["to_device"] for line in report["lines"]) == WEIGHTS + 3 * 16 * 4096 * 4
        assert sum(line["from_device"] for line in report["lines"]) == 3 * 4
        assert "leak" not in [loop["growth"] for loop in report["loops"]]

    now = real["now"]
    assert (now["live"], real["peak"]["live"]) == pytest.approx((card["live"], card["peak"]), abs=MIB)
    assert now["live"] + now["cache"] == card["reserved"]
    assert card["used"] > card["reserved"] or not on_gpu
    if card["listed"]:  # Some containers hide their processes from NVML's list.
        assert now["context"] + now["outside"] == pytest.approx(card["listed"] - card["reserved"], abs=32 * MIB)

    assert untouched["used"] < 32 * MIB
    assert -MIB <= card["live"] - pretended["now"]["live"] <= WORKSPACES
    assert -MIB <= card["peak"] - pretended["peak"]["live"] <= WORKSPACES
    assert pretended["now"]["live"] + pretended["now"]["cache"] == pytest.approx(card["reserved"], abs=WORKSPACES)
