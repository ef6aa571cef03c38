"""List the public names and the command line's flags, reaching each as a user would."""

import argparse
import contextlib
import importlib
import inspect
from collections.abc import Iterator, Sequence
from unittest import mock

import grain
import torch

import stoker
from stoker.cli.main import main
from tests.released import loaders, results
from tests.released.sources import SOURCES

MODULES = ["stoker", *(f"stoker.{name}" for name in ("dgl", "grain", "graph", "pyg", "sources", "torch"))]
_PROTOCOLS = {f"__{name}__" for name in "call enter exit getitem getitems iter len next".split()}  # noqa: SIM905
_ITERATOR = {"close", *_PROTOCOLS}
"""The other members of a loader's iterator are the engine's."""

OBJECTS = {
    "Loader()": loaders.own,
    "iter(Loader())": lambda: iter(loaders.own(workers=0)),
    "Loader().report()": results.report,
    "Loader().report().findings[0]": lambda: results.report().findings[0],
    "Loader().report().processes[0]": lambda: results.report().processes[0],
    "map": lambda: stoker.map,
    "map(output=...)": results.stored_rows,
    "imap()": lambda: stoker.imap([], str, progress=False),
    "share()": lambda: stoker.share(str),
    "explain()": results.explained,
    "explain().report()": lambda: results.explained().report(),
    "explain().report().steps[0]": lambda: results.explained().report().steps[0],
    "explain().report().steps[0].copies[0]": lambda: results.explained().report().steps[0].copies[0],
    "explain().report().loops[0]": lambda: results.explained().report().loops[0],
    "explain().report().alive[0]": lambda: results.explained().report().alive[0],
    "explain().report().overflow": lambda: results.explained().report().overflow,
    "torch.DataLoader()": loaders.drop_in,
    "iter(torch.DataLoader())": lambda: iter(loaders.drop_in(workers=0)),
    "torch.workers()": stoker.torch.workers,
    "grain.DataLoader()": lambda: loaders.with_grain(0),
    "grain iterator": lambda: iter(loaders.with_grain(0)),
    "graph.Graph()": loaders.small_graph,
    "graph.Block()": results.block,
    "graph.NeighborLoader()": loaders.neighbours,
    "iter(graph.NeighborLoader())": lambda: iter(loaders.neighbours(workers=0)),
    "graph.Plan()": results.plan,
    "graph.Plan().seeds": lambda: results.plan().seeds,
    "graph.Plan().hops[0]": lambda: results.plan().hops[0],
    "dgl.DataLoader()": loaders.with_dgl,
    "pyg.NeighborLoader()": loaders.with_pyg,
    "sources.Images()": SOURCES["images-folder"],
    "sources.Mix()": SOURCES["mix-built-in"],
    "sources.SharedList()": SOURCES["list-strings"],
    "sources.Table()": SOURCES["table-npy"],
    "sources.TokenShards()": SOURCES["tokens-bos"],
    **{f"{name}()": getattr(stoker, name) for name in results.ERRORS},
}


def reach(name):
    return importlib.import_module(name) if name in MODULES else OBJECTS[name]()


def bases_of(value):
    """The public classes that it is an instance of."""
    general = (int, tuple, Iterator, Sequence, ImportError, RuntimeError, RuntimeWarning, TimeoutError, TypeError)
    known = {
        **{kind.__name__: kind for kind in (*general, ValueError)},
        **{name: getattr(stoker, name) for name in ("Loader", "Report", "StokerError")},
        **{name: getattr(stoker.graph, name) for name in ("Block", "Graph", "Plan")},
        "torch's DataLoader": torch.utils.data.DataLoader,
        "Grain's DataLoader": grain.DataLoader,
        "Grain's iterator": grain.DataLoaderIterator,
    }
    return [name for name, kind in known.items() if isinstance(value, kind)]


def members_of(name, value):
    """Without those that are only inherited from a peer."""
    if name in MODULES:
        return sorted(value.__all__)
    own = [kind for kind in type(value).__mro__ if kind.__module__.startswith(("stoker", "collections.abc"))]
    names = {member for kind in own for member in vars(kind)} | set(getattr(value, "__dict__", ()))
    if isinstance(value, torch.utils.data.DataLoader):
        names -= set(vars(torch.utils.data.DataLoader([])))
    public = {member for member in names if member in _PROTOCOLS or not member.startswith("_")}
    return sorted(public & _ITERATOR if name.startswith("iter(") else public)


def parameters_of(owner, member):
    """None for data, a protocol, or a peer's class."""
    value = getattr(owner, member)
    is_own = value is stoker.explain or str(getattr(value, "__module__", "")).startswith("stoker")
    if member in _PROTOCOLS or not (callable(value) and is_own):
        return None
    if isinstance(value, type) and issubclass(value, BaseException):
        return None
    return signature_of(value)


def signature_of(function):
    """Such as ``["/positional_only", "either=1", "*", ":keyword_only=None", "**"]``."""
    prefixes = ("/", "", "*", ":", "**")  # In the order of inspect's kinds.
    return [
        prefixes[each.kind]
        + (each.name if "*" not in prefixes[each.kind] else "")
        + ("" if each.default is each.empty else f"={each.default!r}")
        for each in inspect.signature(function).parameters.values()
        if not each.name.startswith("_") or "*" in prefixes[each.kind]
    ]


def listing(name):
    value = reach(name)
    members = {member: parameters_of(value, member) for member in members_of(name, value)}
    return {"bases": bases_of(value), "fields": list(getattr(value, "_fields", ())), "members": members}


COMMANDS = ["", "demo", "doctor", "explain", "pack", "run", "tune"]
_BY_THE_CORES = ("demo", "--workers")
_VALUES = ("0", "1", "100", "1.5", "auto", "1,2", "8GB")


class _Parsing(Exception):
    pass


def parser_of(command):
    def caught(parser, *_, **__):
        raise _Parsing(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", caught):
            main([command] if command else [])
    except _Parsing as parsing:
        (parser,) = parsing.args
    commands = next((action.choices for action in parser._actions if isinstance(action.choices, dict)), None)
    return commands[command] if command and commands else parser


def flags_of(command):
    """Positionals go by their place. ``takes`` has the choices, or those of a few values that the type accepts."""
    found, actions = {}, parser_of(command)._actions
    positionals = [action for action in actions if not action.option_strings]
    for action in actions:
        for name in action.option_strings or [f"positional {positionals.index(action)}"]:
            found[name] = {
                "nargs": action.nargs,
                "required": action.required and action.nargs != argparse.REMAINDER,
                "default": "by the cores" if (command, name) == _BY_THE_CORES else action.default,
                "takes": list(action.choices or _accepted(action)),
            }
    return found


def _accepted(action):
    for text in _VALUES if action.nargs != 0 else ():
        with contextlib.suppress(argparse.ArgumentTypeError, ValueError):
            (action.type or str)(text)
            yield text
