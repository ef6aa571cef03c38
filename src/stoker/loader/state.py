"""A loader's saved state, and its stored form.

The stored form is ``{"stoker_state": 1, "loader": {...}, "user": {...}, "checksum": n}``. ``loader`` holds
only JSON values and is covered by the checksum. ``user`` holds, untouched, what the user's own
``state_dict`` methods returned.
"""

from __future__ import annotations

import copy
import json
import pickle
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stoker.engine.position import Position
from stoker.engine.random import generators
from stoker.engine.random.seeds import Roots
from stoker.engine.task import Checkpoint
from stoker.errors import StateError
from stoker.integrations.lightning import View as View
from stoker.transport import codec

FORMAT_VERSION = 1
_VERSION_KEY = "stoker_state"
_OPTIONAL = ("reseed_generators",)
"""Parts of the identity that are stored only if they are set."""


@dataclass
class State:
    """Pickled loaders name this class and its fields."""

    identity: dict[str, Any]
    """What must be the same in the loader that resumes."""
    epoch: int = -1
    seed: int = 0
    finished: bool = True
    """If so, the next ``iter()`` begins the epoch after ``epoch``."""
    roots: Roots | None = None
    streams: int | None = None
    """The worker count, if with another there would be other batches."""
    position: Position = field(default_factory=Position)
    opening: dict[int, Checkpoint] = field(default_factory=dict)
    order: dict[str, Any] = field(default_factory=dict)
    """The front door's own part."""
    sampler_state: Any = None
    files: dict[str, Any] | None = None
    """The ``digest`` of the files that the loader's sources have opened, and the ``rank`` whose files they are."""

    def adopt(self) -> None:
        """Drop the seeds and the replay checks of the rank that saved it, so that another rank can use it.

        Lightning and many programs give every rank the state of rank 0.
        """
        latest = self.position.checkpoints
        unchecked = {worker: each._replace(digest=None, origin=None) for worker, each in latest.items()}
        self.roots, self.position = None, self.position._replace(checkpoints=unchecked)


def encode(state: State) -> dict[str, Any]:
    user: dict[str, Any] = {} if state.sampler_state is None else {"sampler": copy.deepcopy(state.sampler_state)}
    position = state.position
    resumable = {worker for worker, checkpoint in position.checkpoints.items() if not checkpoint.replay}
    opening = {worker: checkpoint for worker, checkpoint in state.opening.items() if worker not in resumable}
    fields = {
        "identity": {name: value for name, value in state.identity.items() if value or name not in _OPTIONAL},
        "epoch": state.epoch,
        "seed": state.seed,
        "finished": state.finished,
        "roots": state.roots and list(state.roots),
        "streams": state.streams,
        "tasks": position.number,
        "batches": position.batches,
        "ahead": sorted(position.ahead),
        "turn": position.turn,
        "opening": _encode_checkpoints("opening", opening, user),
        "latest": _encode_checkpoints("latest", position.checkpoints, user),
        "order": state.order,
        "user": sorted(user),
        **({} if state.files is None else {"files": state.files}),
    }
    return {
        _VERSION_KEY: FORMAT_VERSION,
        "loader": copy.deepcopy(fields),
        "user": user,
        "checksum": _checksum(fields),
    }


def decode(stored: Any, identity: dict[str, Any]) -> State | None:
    """None for an empty dict, which means to start afresh."""
    if isinstance(stored, Mapping) and not stored:
        return None
    fields, user = _verified(stored)
    for name, value in identity.items():
        if (saved := fields["identity"].get(name)) != value:
            raise StateError(
                f"This state was saved with {name} {saved!r}, but this loader has {name} {value!r}. "
                "Build the loader as it was, or start the epoch afresh without the state."
            )
    checkpoints = _decode_checkpoints("latest", fields["latest"], user)
    return State(
        identity=identity,
        epoch=fields["epoch"],
        seed=fields["seed"],
        finished=fields["finished"],
        roots=fields["roots"] and tuple(fields["roots"]),
        streams=fields["streams"],
        position=Position(
            fields["tasks"], fields["batches"], None, dict.fromkeys(fields["ahead"]), fields["turn"], checkpoints
        ),
        opening=_decode_checkpoints("opening", fields["opening"], user),
        order=copy.deepcopy(fields["order"]),
        sampler_state=copy.deepcopy(user.get("sampler")),
        files=fields.get("files"),
    )


def identity_of(stored: Any) -> dict[str, Any]:
    return dict(_verified(stored)[0]["identity"])


def _verified(stored: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    if not isinstance(stored, Mapping) or type(stored.get(_VERSION_KEY)) is not int:
        raise StateError(
            f"This is not a stoker loader's state, or it is damaged: it has no format version ({_VERSION_KEY!r}). "
            "Pass what state_dict() returned."
        )
    if stored[_VERSION_KEY] > FORMAT_VERSION:
        raise StateError(
            f"This state has format version {stored[_VERSION_KEY]}, and this stoker reads up to version "
            f"{FORMAT_VERSION}. Upgrade stoker to resume from it."
        )
    try:
        fields, user = dict(stored["loader"]), dict(stored["user"])
        intact = stored[_VERSION_KEY] > 0 and _checksum(fields) == stored["checksum"] and sorted(user) == fields["user"]
    except (KeyError, TypeError, ValueError):
        intact = False
    if not intact:
        raise StateError("This state is damaged: it does not match its checksum. Resume from an earlier checkpoint.")
    return fields, user


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _encode_checkpoints(name: str, checkpoints: dict[int, Checkpoint], user: dict[str, Any]) -> dict[str, Any]:
    user.update({f"{name} {worker}": pickle.loads(each.state) for worker, each in checkpoints.items() if each.state})
    return {
        str(worker): {"generators": generators.encode(each.generators), "replay": each.replay, **_for_replay(each)}
        for worker, each in checkpoints.items()
    }


def _for_replay(checkpoint: Checkpoint) -> dict[str, Any]:
    """These keys are optional."""
    if not checkpoint.replay or checkpoint.digest is None:
        return {}
    return {"digest": checkpoint.digest, "origin": generators.encode(checkpoint.origin or {})}


def _decode_checkpoints(name: str, checkpoints: dict[str, Any], user: dict[str, Any]) -> dict[int, Checkpoint]:
    return {
        int(worker): Checkpoint(
            generators.decode(each["generators"]),
            codec.dumps(user[f"{name} {worker}"]) if f"{name} {worker}" in user else None,
            each["replay"],
            each.get("digest"),
            generators.decode(each.get("origin", {})),
        )
        for worker, each in checkpoints.items()
    }
