"""What the doctor found, as text, as data and as a page."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stoker.cli.doctor.machine import Machine
from stoker.explain import finding, page
from stoker.explain.finding import Finding
from stoker.explain.words import counted

if TYPE_CHECKING:
    from stoker.explain.report import Report

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checkup:
    machine: Machine
    script: str | None = None
    ending: str = ""
    """How the script ended, as a sentence."""
    loaders: list[tuple[str, Report]] = field(default_factory=list)
    hang: Finding | None = None
    stacks: dict[str, str] = field(default_factory=dict)

    @property
    def own_findings(self) -> list[Finding]:
        """The hang, and the machine's findings that no loader's report has."""
        known = {each.code for _, report in self.loaders for each in report.findings}
        return [*filter(None, [self.hang]), *(each for each in self.machine.findings if each.code not in known)]

    @property
    def findings(self) -> list[Finding]:
        return [*(each for _, report in self.loaders for each in report.findings), *self.own_findings]

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "findings": [dataclasses.asdict(each) for each in self.findings],
            "machine": self.machine.facts,
            "script": self.script,
            "ending": self.ending,
            "loaders": [{"name": name, **report.to_dict()} for name, report in self.loaders],
            "stacks": self.stacks,
        }

    def to_html(self) -> str:
        stacks = (page.card(name, "", page.preformatted(stack)) for name, stack in self.stacks.items())
        in_loaders = [(name, each.title, each.cure) for name, report in self.loaders for each in report.findings]
        return page.document(
            f"stoker doctor {self.script or ''}".strip(),
            page.banner(self._summary(), self.ending, good=not self.findings),
            finding.as_html(self.own_findings),
            page.section("Findings in the loaders below", page.table(("loader", "finding", "cure"), in_loaders)),
            page.section("Stacks", *stacks),
            page.section("Machine", page.table(("part", "state"), self.machine.rows())),
            *(_loader_page(name, report) for name, report in self.loaders),
        )

    def __str__(self) -> str:
        return "\n\n".join(self._blocks())

    def _blocks(self) -> Iterator[str]:
        yield _block("Machine", "\n".join(f"{name:<12} {value}" for name, value in self.machine.rows()))
        yield from (_block(name, str(report)) for name, report in self.loaders)
        yield from (_block(f"Stack of {name}", stack) for name, stack in self.stacks.items())
        yield from map(str, self.own_findings)
        yield f"{self.ending} {self._summary()}.".strip()

    def _summary(self) -> str:
        codes = [each.code for each in self.findings]
        return f"{counted(len(codes), 'finding')}: {', '.join(dict.fromkeys(codes))}" if codes else "No findings"


def _loader_page(name: str, report: Report) -> page.Html:
    from stoker.explain.report import page_body  # It imports NumPy, which must wait for the script.

    return page.join([page.heading(name), page_body(report)])


def _block(title: str, body: str) -> str:
    return f"{title}:\n{textwrap.indent(textwrap.dedent(body), '  ')}"
