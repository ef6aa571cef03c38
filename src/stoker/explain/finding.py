"""A fault that was found: a stable code, the evidence, and one cure."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from stoker.common.text import printable
from stoker.explain import page


@dataclass(frozen=True)
class Finding:
    code: str
    title: str
    evidence: str
    cure: str
    numbers: dict[str, Any] = field(default_factory=dict)
    """The evidence for programs to read."""

    def __str__(self) -> str:
        return printable(f"[{self.code}] {self.title}\n  {self.evidence}\n  Cure: {self.cure}")


def as_html(findings: Iterable[Finding]) -> page.Html:
    cards = (
        page.card(
            each.title, each.code, page.paragraph(each.evidence), page.paragraph(f"Cure: {each.cure}", faint=True)
        )
        for each in findings
    )
    return page.section("Findings", *cards)
