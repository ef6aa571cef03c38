"""Enter Grain's loaders and ``mp_prefetch`` datasets in the tally, on the thread and at the line that iterates them."""

from __future__ import annotations

from typing import Any

import grain

from stoker.cli.summary import watch
from stoker.cli.summary.request import Request
from stoker.common.patches import Patches
from stoker.grain import hook, internals
from stoker.grain.prefetch import PrefetchDataset


def loaders(request: Request) -> None:
    def iterate_loader(plain: Any, loader: Any) -> Any:
        if (tally := watch.tally(request)) is not None:
            entry = tally.entry_of(loader, type(loader).__name__, internals.arguments_of(loader)["data_source"])
            entry.why_left = hook.why_left(loader)
            if not entry.why_left:
                stand_in = hook.stand_in_for(loader)
                entry.could_have_workers = stand_in.worker_count == 0
                tally.follow(stand_in._stoker_session.engine, entry)
        return plain(loader)

    def iterate_dataset(plain: Any, dataset: PrefetchDataset) -> Any:
        if (tally := watch.tally(request)) is not None:
            tally.follow(dataset.session.engine, tally.entry_of(dataset, "mp_prefetch", dataset.dataset))
        return plain(dataset)

    Patches().wrap(grain.DataLoader, "__iter__", iterate_loader)
    Patches().wrap(PrefetchDataset, "__iter__", iterate_dataset)
