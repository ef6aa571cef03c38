"""Additions pass. A removal, a new name, another order or another default fails."""

import pytest

from tests.released import interface
from tests.released.stored import recorded

OPTIONS = {
    *("workers", "threads_per_worker", "executor", "start", "worker_gpus"),
    *("memory_limit", "seeding", "on_error", "retries", "timeout"),
}
TORCH_ARGUMENTS = {
    *("num_workers", "pin_memory", "pin_memory_device", "prefetch_factor", "persistent_workers", "in_order"),
    *("multiprocessing_context", "worker_init_fn", "sampler", "batch_sampler", "collate_fn", "generator"),
}
KEYWORDS = {
    "stoker.map": OPTIONS,
    "stoker.imap": OPTIONS,
    "stoker.torch.install": OPTIONS,
    "stoker.torch.workers": OPTIONS - {"workers"},
    "stoker.torch.DataLoader": set(),
    "stoker.grain.DataLoader": OPTIONS - {"workers"},
    "stoker.graph.NeighborLoader": OPTIONS,
    "stoker.graph.layerwise": OPTIONS,
    "stoker.dgl.DataLoader": OPTIONS | TORCH_ARGUMENTS,
    "stoker.pyg.NeighborLoader": OPTIONS | TORCH_ARGUMENTS,
}
"""What the release took through ``**``. A signature without that has to name them all."""
CORRECTED = {"stoker.torch.DataLoader": {"num_workers='auto'": "num_workers=0"}}
"""Defaults that gave wrong results. Workers that nobody had asked for froze a dataset's own random numbers."""


def breaks(old, new, keywords=None):
    """How calls that fit the parameters ``old`` would fail, or mean something else, under ``new``."""

    def name(parameter):
        return parameter.lstrip("/:").partition("=")[0]

    def allows(now, before):
        """A parameter may get a default, and may come to be accepted both by place and by name."""
        return bool({before, before.lstrip("/:")} & {now, now.partition("=")[0]})

    found, by_name = [], {name(each): each for each in new}
    for place, before in enumerate(old):
        if before == "**":
            if "**" not in new and (keywords is None or not keywords <= by_name.keys()):
                found.append("** takes fewer keywords")
        elif (now := by_name.get(name(before))) is None or not allows(now, before):
            found.append(f"{before} became {now}")
        elif before[0] != ":" and new.index(now) != place:
            found.append(f"{before} moved")
    known = set(map(name, old))
    return found + [f"{each} is required" for each in new if name(each) not in known and not {"=", "*"} & set(each)]


@pytest.mark.parametrize(
    ("new", "passes"),
    [
        ("a b=1 :c=2 **", True),
        ("a=0 b=1 d=4 c=2 :e=5 **", True),
        ("a b=1 :workers=0 :c=2", True),
        ("a b=1 :c=2", False),
        ("a :c=2 **", False),
        ("z b=1 :c=2 **", False),
        ("a d=4 b=1 :c=2 **", False),
        ("a :b=1 :c=2 **", False),
        ("/a b=1 :c=2 **", False),
        ("a b=2 :c=2 **", False),
        ("a b :c=2 **", False),
        ("a b=1 :c=2 :d **", False),
    ],
)
def test_only_additions_to_a_signature_pass(new, passes):
    assert (not breaks(["a", "b=1", ":c=2", "**"], new.split(), {"workers"})) == passes


@pytest.mark.parametrize("name", recorded("names"))
def test_every_member_is_there_and_takes_the_same_calls(name):
    old, value = recorded("names")[name], interface.reach(name)
    assert set(old["bases"]) <= set(interface.bases_of(value))
    assert not old["fields"] or old["fields"] == list(value._fields)
    assert [member for member in old["members"] if not hasattr(value, member)] == []
    assert name not in interface.MODULES or set(old["members"]) <= set(value.__all__)
    problems = {
        member: breaks(
            [CORRECTED.get(f"{name}.{member}", {}).get(each, each) for each in parameters],
            interface.signature_of(getattr(value, member)),
            KEYWORDS.get(f"{name}.{member}"),
        )
        for member, parameters in old["members"].items()
        if parameters is not None
    }
    assert {member: found for member, found in problems.items() if found} == {}


@pytest.mark.parametrize("command", recorded("flags"), ids=lambda command: command or "stoker")
def test_every_flag_is_there_and_takes_the_same_values(command):
    old, new = recorded("flags")[command], interface.flags_of(command)
    assert old.keys() <= new.keys()
    for name, before in old.items():
        assert (new[name]["nargs"], new[name]["default"]) == (before["nargs"], before["default"]), name
        assert set(before["takes"]) <= set(new[name]["takes"]), name
    assert [name for name in new if new[name]["required"] and not old.get(name, {}).get("required")] == []
