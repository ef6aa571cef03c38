"""Findings about the dataset, from what it holds and what its workers were seen to do."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from stoker.common.units import format_bytes
from stoker.explain.contents import Contents
from stoker.explain.finding import Finding
from stoker.explain.subject import Subject
from stoker.explain.words import counted

_COPIED_BYTES = 32 << 20
_GROWN_BYTES = 128 << 20
_SEEDING = {"seed", "manual_seed", "setstate", "set_state", "bit_generator"}
_RESEEDING = {"get_worker_info", "getpid", *_SEEDING}


def copied_memory(
    held: Contents, workers: int, private: int | None, grown: int, *, forked: bool, pickles_arrays: bool
) -> Iterator[Finding]:
    """``private`` is the largest worker's private bytes, and ``grown`` their rise since its first batches."""
    sizes = {path: size for path, (_, size) in held.copied.items() if not (forked and path in held.unread)}
    sizes |= held.arrays if pickles_arrays else {}
    path = max(sizes, key=sizes.__getitem__, default="")
    measured = "" if private is None else f" A worker has {format_bytes(private)} of private memory so far."
    if path and sizes[path] >= _COPIED_BYTES:
        if path in held.copied:
            cause = f"holds {held.copied[path][0]:,} Python objects, and a worker copies each one that it reads"
            cure = "Store it as stoker.sources.SharedList(items), or as a NumPy array of numbers."
        else:
            cause = "is an array that is pickled for each worker"
            cure = "Use stoker's loader, which shares it, or open it with np.load(path, mmap_mode='r')."
        evidence = f"{path} {cause}: an estimated {format_bytes(sizes[path])} for each of {workers}.{measured}"
    elif grown >= _GROWN_BYTES:
        path = held.caches[0] if len(held.caches) == 1 else ""
        suspects = f" They may be filling {' or '.join(held.caches)}, which is empty here." if held.caches else ""
        evidence = f"Workers have grown by up to {format_bytes(grown)} each, and there are {workers}.{suspects}"
        cure = "Fill caches before the loop, in arrays or a stoker.sources.SharedList, so that workers share them."
    else:
        return
    numbers = {"attribute": path or None, "bytes": max(grown, sizes.get(path, 0)), "workers": workers}
    yield Finding("memory-copied", "Memory is copied into each worker", evidence, cure, numbers)


def gpu_tensors(held: Contents) -> Iterator[Finding]:
    if held.on_gpu:
        path = max(held.on_gpu, key=lambda each: held.on_gpu[each][1])
        total = sum(size for _, size in held.on_gpu.values())
        yield Finding(
            "gpu-dataset",
            "The dataset holds GPU tensors",
            f"{path} is on {held.on_gpu[path][0]}; the dataset has {format_bytes(total)} on GPUs, in "
            f"{counted(len(held.on_gpu), 'tensor')}. A worker cannot read them without a GPU context of its own.",
            "Keep the data on the CPU and move each batch in the loop. Pass a model through stoker.share().",
            {"attribute": path, "bytes": total},
        )


def forked_handles(held: Contents, *, shares_offsets: bool) -> Iterator[Finding]:
    if "getpid" in held.names or "dataset" in held.init_names:
        return  # Each worker opens its own.
    harmless = held.read_only_files if not shares_offsets or held.names & {"pread", "mmap"} else ()
    handles = {path: what for path, what in held.handles.items() if path not in harmless and path not in held.unread}
    if handles:
        shown = "; ".join(f"{path} is {what}" for path, what in list(handles.items())[:3])
        yield Finding(
            "fork-unsafe-handle",
            "The workers inherit a handle that does not survive a fork",
            f"{shown}. Forked workers that use it may read wrong data, or hang.",
            "Open it on first use inside __getitem__ or __iter__, and never in the main process.",
            {"attribute": next(iter(handles)), "handles": len(handles)},
        )


def repeated_generators(
    held: Contents, states: dict[tuple[int, int], list[dict[str, int]]], subject: Subject, *, forked: bool
) -> Iterator[Finding]:
    """``states`` has, by pool and worker, a digest of each held generator after each of its first two batches."""
    # Later states may meet in a healthy program: it seeds by index, or all workers shuffle alike and then split.
    drawing: dict[str, list[tuple[int, tuple[int, int]]]] = defaultdict(list)
    for (pool, _), (first, *later) in states.items():
        for path, digest in later[0].items() if later else ():
            if first.get(path, digest) != digest and path.rpartition(".")[0] not in held.certain:
                drawing[path].append((pool, (first[path], digest)))
    # A worker that is not forked may have made its own, by importing a module or unpickling the dataset.
    copied = forked and subject.init is None and not subject.reseeds and not held.names & _RESEEDING
    for path, walks in drawing.items():
        workers = max(Counter(pool for pool, _ in walks).values())
        if (coincide := len(set(walks)) < len(walks)) or (workers > 1 and copied):
            proof = "their copies passed through the same states" if coincide else "nothing reseeds their copies"
            title, evidence = "worker", f"{workers} workers draw from the generator {path}, and {proof}."
        elif len({walk for _, walk in walks}) < len(walks) and not held.names & _SEEDING:
            title, evidence = "epoch", f"Each epoch's workers begin with the same copy of the generator {path}."
        else:
            continue
        numbers = {"attribute": path, "workers": workers}
        yield Finding(
            "repeated-generator", f"Every {title} draws the same random numbers", evidence, _cure(subject), numbers
        )
        return


def _cure(subject: Subject) -> str:
    by_hand = "draw from random, np.random or torch, which are seeded apart, or reseed it in worker_init_fn."
    if subject.reseeds is False:
        which = " if it is an augmentation library's" if subject.streams else ""
        return f"Pass reseed_generators=True{which}, or {by_hand}"
    return by_hand[0].upper() + by_hand[1:]
