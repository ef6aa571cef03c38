"""What every loader class has: saved states, a report, and one way to close."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from stoker.errors import StateError
from stoker.explain.report import Report
from stoker.integrations import lightning
from stoker.loader import ranks, state
from stoker.loader.batches import Batches
from stoker.loader.holder import session_of
from stoker.loader.session import Session
from stoker.loader.state import State, View
from stoker.sources.base import files_digest_of

L = TypeVar("L", bound="BaseLoader")


class BaseLoader:
    @property
    def _stoker_session(self) -> Session:
        return session_of(self, Session)

    def _identity(self) -> dict[str, Any]:
        """What must be the same in a loader that resumes from this one's state."""
        raise NotImplementedError

    def _stoker_data(self) -> tuple[Any, bool]:
        """What it reads, and whether all ranks are known to read the same."""
        return None, False

    def _opened_files(self) -> dict[str, Any] | None:
        dataset, same = self._stoker_data()
        digest = files_digest_of([dataset])
        return None if digest is None else {"digest": digest, "rank": 0 if same else ranks.current().rank}

    def _check_files(self, saved: State) -> None:
        """Refuse to finish an epoch over other files than it began with.

        Another rank's state is not compared: ranks may have files of their own, and often all get rank 0's state.
        """
        then, checks = saved.files, getattr(self, "check_replays", None)
        if not then or saved.finished or checks is False:
            return
        if (now := self._opened_files()) and now["rank"] == then["rank"] and now != then:
            raise StateError(
                "This state was saved within an epoch over other files: their contents, the chosen columns, or the "
                "names or labels of rows have changed since. Restore them, or start the epoch afresh without the state."
                + (" check_replays=False finishes it with the new files." if checks else "")
            )

    def _to_save(self, saved: State | None, view: View | None) -> State:
        """Complete the session's state, which is None before the first epoch. ``saved`` must stay as it is."""
        raise NotImplementedError

    def _take_over(self, saved: State | None) -> None:
        """Check a state that is being loaded, and set what the loader itself keeps of it."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Return the place that the latest ``iter()`` has reached, counting only the batches that you have received.

        It starts no worker and waits for no other rank. The state can be saved as JSON, and loads under
        ``torch.load(weights_only=True)``, provided that the states of your dataset and sampler do. A copy or a fork of
        the loader keeps the state of that moment, so a checkpoint can be written in the background.
        """
        view = lightning.view_of(self)
        saved = self._to_save(self._stoker_session.state(view), view)
        return state.encode(dataclasses.replace(saved, identity=self._identity(), files=self._opened_files()))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next ``iter()`` go on from a saved state.

        What that ``iter()`` gives depends on when the state was taken:

        - Within an epoch: the rest of that epoch. Right after an error, that begins with the batch that failed.
        - After the last batch, but inside the loop: no batches, as in torchdata. Under Lightning, the next epoch.
        - After the loop has ended: the next epoch.
        - Before the first ``iter()``: the first epoch.

        The state's seed replaces the loader's. So does its number of workers, with a warning, if another number would
        give other batches.

        Args:
            state_dict: What :meth:`state_dict` or :func:`stoker.merge_states` returned, or ``{}`` to start afresh.

        Raises:
            stoker.StateError: The state is damaged, or has a later format. Or it was saved with another kind of
                loader, dataset length, batch size, ``shuffle``, ``seeding`` or ``reseed_generators``, or within an
                epoch over other files. The state of a :func:`stoker.stream` loads at any batch size.
        """
        saved = state.decode(state_dict, self._identity())
        if saved is not None:
            self._check_files(saved)
        self._take_over(saved)
        self._stoker_session.load(saved)

    def report(self) -> Report:
        """Return a :class:`stoker.Report` that says where this loader's time has gone so far, and what to change."""
        return self._stoker_session.report()

    def close(self) -> None:
        """Stop all workers. The batches that you hold stay valid, and the loader can be iterated again."""
        self._stoker_session.close()

    def __enter__(self: L) -> L:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        fields = {name: None if isinstance(value, Batches) else value for name, value in vars(self).items()}
        return {**fields, "_stoker": copy.copy(fields.get("_stoker"))}

    if TYPE_CHECKING:  # Each engine option is an attribute.

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...
