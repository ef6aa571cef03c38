"""The example, and the promise of one copy of a model, with a small pretrained one."""

import json

from tests.support import ROOT, run_script

SCRIPT = """
import gc, json, os, sys
import numpy as np, psutil, torch
sys.path.insert(0, sys.argv[1])
import cloudpickle, embed as example, stoker

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
cloudpickle.register_pickle_by_value(example)
os.environ["TOKENIZERS_PARALLELISM"] = "true"
torch.set_num_threads(2)
dataset, embed = example.sentences(24), example.embedder(MODEL)
gc.freeze()  # The collections at exit need not walk these imports.
model = next(cell.cell_contents for cell in embed.__closure__ if isinstance(cell.cell_contents, torch.nn.Module))
expected = np.concatenate([embed(batch)["embedding"] for batch in dataset.iter(4)])

def watched(batch):
    address = model.embeddings.word_embeddings.weight.data_ptr()
    found = embed(batch)
    sum(float(weight.detach().sum()) for weight in model.parameters())
    inside, private = False, None
    for line in open("/proc/self/smaps"):
        first, *rest = line.split()
        if not first.endswith(":"):
            low, high = (int(bound, 16) for bound in first.split("-"))
            inside = low <= address < high
        elif inside and first == "Private_Dirty:":
            dirty = int(rest[0])
        elif inside and first == "Anonymous:":
            private = min(dirty, int(rest[0])) << 10
    return {**found, "private": [private] * len(batch["text"]), "pid": [os.getpid()] * len(batch["text"])}

facts = {"weights": model.embeddings.word_embeddings.weight.nbytes}
for start, sort_by in (("fork", None), ("clean", "text")):
    result = stoker.map(dataset, watched, batched=True, batch_size=4, num_proc=2, start=start, sort_by=sort_by)
    facts[start] = {
        "error": float(abs(np.array(result["embedding"]) - expected).max()),
        "private": max(result["private"]),
        "workers": len(set(result["pid"]) - {os.getpid()}),
        "why": stoker.map.report().start_reason,
        "type": str(result.features["embedding"]),
    }
facts["variable"] = os.environ["TOKENIZERS_PARALLELISM"]

sys.argv[1:] = ["--model", MODEL, "--rows", "40", "--sort", "--output", "out", "--query", dataset[7]["text"]]
facts["query"], facts["batches"] = dataset[7]["text"], []
for _ in range(2):
    example.main()
    facts["batches"].append(stoker.map.report().batches)
sys.argv[1:] = ["--model", MODEL, "--rows", "40", "--output", "unsorted"]
example.main()
facts["batches"].append(stoker.map.report().batches)
print(json.dumps(facts))
"""


def test_the_example_runs_and_workers_share_the_weights_of_a_model_that_has_run(tmp_path):
    done = run_script(tmp_path, SCRIPT, ROOT / "examples" / "embed_sentences", timeout=110)
    *printed, last = done.stdout.splitlines()
    facts = json.loads(last)
    for start in ("fork", "clean"):
        assert facts[start]["error"] < 1e-4
        assert facts[start]["private"] < facts["weights"] / 2
        assert facts[start]["workers"] == 2
        assert "no worker is forked" not in facts[start]["why"]
        assert facts[start]["type"] == "List(Value('float32'))"
    assert facts["variable"] == "true"
    assert printed[0].startswith("40 sentences")
    assert printed[1] == printed[3]
    assert printed[1].endswith(f": {facts['query']}")
    assert facts["batches"][0] > 2  # The pass that counts tokens is in there.
    assert facts["batches"][1:] == [0, 2]
