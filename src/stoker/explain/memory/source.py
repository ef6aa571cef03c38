"""A user's file as statements and loops."""

from __future__ import annotations

import ast
import linecache
import warnings
from dataclasses import dataclass, field

_LOOPS = (ast.For, ast.While)


@dataclass(eq=False)
class Line:
    """A statement, or the head of a compound one, however many lines it spans."""

    label: str
    number: int = 0
    code: str = ""
    names: tuple[str, ...] | None = None
    """The variables that it mentions, or None if the source is not at hand."""
    changes: frozenset[str] = frozenset()
    body: list[Line] = field(default_factory=list)
    """Of a loop; other statements have none."""
    last: int = 0
    runs: int = 0
    scans: int = 0


class SourceFile:
    def __init__(self, path: str, label: str) -> None:
        self._label = label
        self._lines: dict[int, Line] = {}
        linecache.checkcache(path)
        self._text = linecache.getlines(path)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse("".join(self._text))
        except (SyntaxError, ValueError):
            return
        statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
        for node in statements:
            self._add(node)
        for node in statements:
            if isinstance(node, _LOOPS):
                head = self._lines[node.lineno]
                head.last = node.body[-1].end_lineno or node.lineno
                head.body = list(dict.fromkeys(map(self.at, range(node.body[0].lineno, head.last + 1))))

    def at(self, number: int) -> Line:
        if number not in self._lines:
            code = "".join(self._text[number - 1 : number]).strip()
            self._lines[number] = Line(f"{self._label}:{number}", number, code, () if code or self._text else None)
        return self._lines[number]

    def _add(self, node: ast.stmt) -> None:
        parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, (ast.expr, ast.withitem))]
        inner = [each for part in parts for each in ast.walk(part)]
        line = self.at(node.lineno)
        mentioned = (each.id for each in inner if isinstance(each, ast.Name))
        line.names = tuple(dict.fromkeys((*(line.names or ()), *mentioned)))
        changed = [each for each in inner if isinstance(getattr(each, "ctx", None), ast.Store)]
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            changed.append(getattr(node.value.func, "value", node))
        line.changes |= {_root(each) for each in changed}
        end = max([node.lineno, *(getattr(each, "end_lineno", 0) for each in inner)])
        if end > node.lineno:
            line.code = " ".join(text.strip() for text in self._text[node.lineno - 1 : end])
        for number in range(node.lineno + 1, end + 1):
            self._lines.setdefault(number, line)


def _root(node: ast.AST) -> str:
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return getattr(node, "id", "")
