"""Reports, plans and other things that public calls return, and the files that loaders leave."""

import functools
import json
import os
import re
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch.utils.data import BatchSampler

import stoker
from tests.released import loaders, sources, user_code
from tests.released.stored import HERE, leaves, text_of

ERRORS = [
    *("LoaderTimeout", "MissingExtra", "NotPicklable", "StateError"),
    *("StokerError", "StokerWarning", "TooManyFailures", "WorkerCrashed"),
]


@functools.cache
def report():
    """With a finding, a skipped sample, a tuning decision and a worker."""
    nested = BatchSampler(range(4), 2, drop_last=False)
    with warnings.catch_warnings(record=True):
        options = {"sampler": nested, "batch_size": 2, "on_error": "skip"}
        with stoker.torch.DataLoader(_FirstFails(), **options) as loader:
            list(loader)
            return loader.report()


class _FirstFails(user_code.Numbers):
    def __getitem__(self, indices):
        return 1 // indices[0]


@functools.cache
def explained():
    """With a copy, a loop, live tensors and an overflow."""
    kept = []
    with stoker.explain(pretend_gpu="1MB") as run, run.step("copies"):
        for _ in range(4):
            kept.append(torch.ones(100_000).cuda())
    return run


def plan():
    with loaders.neighbours(loaders.small_graph, max_batch_bytes="1MB") as loader:
        return loader.plan()


def block():
    with loaders.neighbours(loaders.small_graph) as loader:
        return next(iter(loader))[2][0]


def stored_rows():
    return stoker.map(range(3), str, output=f"{HERE}/rows", num_proc=0, progress=False)


def graph_text(graph):
    arrays = (graph.indptr, graph.indices, graph.edge_ids, graph.node_data, graph.edge_data)
    with loaders.neighbours(lambda: graph, weights="w") as loader:
        return [*map(text_of, arrays), *map(text_of, loader)]


def batches_under(count):
    loader = torch.utils.data.DataLoader(user_code.Faulty(), 3, num_workers=count)
    return [int(count), *loaders.epochs(loader, 0, 1)]


def _error(kind):
    return lambda: kind("the message"), lambda error: [type(error) is kind, str(error)]


PICKLED = {
    "report": (report, lambda report: report.to_dict()),
    "memory-report": (lambda: explained().report(), lambda report: report.to_dict()),
    "plan": (plan, lambda plan: plan.to_dict()),
    "block": (block, text_of),
    "graph": (loaders.small_graph, graph_text),
    "workers": (lambda: stoker.torch.workers(2, on_error="skip", seeding="worker"), batches_under),
    **{name: _error(getattr(stoker, name)) for name in ERRORS},
}
"""How to make each, and how to turn it into JSON data."""


def report_keys():
    """Those of a finding's numbers are left out, since the machine may add findings."""
    report().save("report.json")
    explained().report().save("memory.json")
    forms = {name: json.loads(Path(f"{name}.json").read_text()) for name in ("report", "memory")}
    forms.update(flat=report().to_dict(flat=True), plan=plan().to_dict())
    return {
        name: sorted({re.sub(r"/\d+|(?<=/numbers)/.*", "", path) for path in leaves(form)})
        for name, form in forms.items()
    }


def indexed_shards():
    """Open shards with the default cache in ``cache``. An index holds its shard's ctime, which no call can set."""

    def timeless(stat):
        return lambda *given, **named: os.stat_result(stat(*given, **named), {"st_mtime_ns": 1, "st_ctime_ns": 2})

    with (
        mock.patch.dict(os.environ, XDG_CACHE_HOME=f"{HERE}/cache"),
        mock.patch.multiple(os, stat=timeless(os.stat), fstat=timeless(os.fstat)),
    ):
        opened = [sources.tokens(packing, cache_dir=None) for packing in ("bos", "best_fit")]
    return list(map(sources.contents, opened))


def ledger_entry():
    """The name and the fields of what a running loader posts."""
    with stoker.Loader(range(10_000)) as loader:
        for _ in loader:
            for path in Path(os.environ["STOKER_LEDGER_DIR"]).glob("stoker-*"):
                return path.name, json.loads(path.read_text())
    raise AssertionError("the loader never joined the ledger")
