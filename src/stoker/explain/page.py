"""One self-contained HTML page. Whatever is not ``Html`` is escaped, and the page has no script."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence

from stoker.common.text import printable

_NUMBER = re.compile(r"[-+~≈]*\d[\d,.e+-]* ?(%|[A-Za-z]{0,3})|[-\N{EN DASH}]?")
_STYLE = """
:root{color-scheme:light dark;--page:#f4f5f7;--card:#fff;--ink:#1c2330;--faint:#606a7b;--rule:#e2e5ea;
--c0:#2f6fde;--c1:#e8890c;--c2:#1a9e77;--c3:#d1435b;--c4:#a9b2c1;--c5:#8459cf}
@media(prefers-color-scheme:dark){:root{--page:#12151b;--card:#1b2029;--ink:#e4e8ef;--faint:#9aa4b5;--rule:#2d3441}}
*{box-sizing:border-box}
body{margin:0 auto;padding:20px 24px;max-width:1160px;background:var(--page);color:var(--ink);
font:14px/1.45 system-ui,sans-serif;overflow-wrap:anywhere}
h1{font-size:15px;margin:0 0 12px;color:var(--faint)}h2{font-size:14px;margin:0 0 8px}h3{font-size:14px;margin:0}
main{display:grid;grid-template-columns:repeat(2,minmax(0,1fr));gap:12px}main>*{grid-column:1/-1}
@media(min-width:760px){main>.half{grid-column:auto}}
section,.tile,.banner{background:var(--card);border:1px solid var(--rule);border-radius:8px;padding:12px 16px}
section{overflow-x:auto}p{margin:4px 0}ul{margin:0;padding-left:18px}
.banner{border-left:5px solid var(--c1)}.banner.good{border-left-color:var(--c2)}.banner b{font-size:20px}
.tiles{display:grid;grid-template-columns:repeat(auto-fit,minmax(130px,1fr));gap:12px}
.tile b{display:block;font-size:20px}.tile span,.faint{color:var(--faint)}
.card{border-left:3px solid var(--c3);padding:0 12px;margin:10px 0}
code,pre{font:12.5px/1.45 ui-monospace,monospace}pre{margin:6px 0;white-space:pre-wrap}
table{border-collapse:collapse;width:100%;font-variant-numeric:tabular-nums}
th{color:var(--faint);font-weight:500;overflow-wrap:normal}
th,td{text-align:left;vertical-align:top;padding:4px 8px;border-bottom:1px solid var(--rule)}
tr:last-child td{border:0}.n{text-align:right}td.n{white-space:nowrap}
svg{width:100%;height:auto;display:block}svg text{fill:var(--faint);font-size:11px}svg .rule{stroke:var(--rule)}
.flame rect{opacity:.4}.flame:hover rect{opacity:.7}.flame text{fill:var(--ink);pointer-events:none}
.legend span{margin-right:14px;color:var(--faint);font-size:12px;display:inline-block}
.legend i{display:inline-block;width:9px;height:9px;border-radius:2px;margin-right:5px}
"""


class Html(str):
    """Markup that this package made, and so is not escaped again."""


def text(value: object) -> Html:
    if isinstance(value, Html):
        return value
    return Html(html.escape(printable(str(value))))


def join(parts: Iterable[object]) -> Html:
    return Html("".join(map(text, parts)))


def document(title: str, *parts: object) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{text(title)}</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>{text(title)}</h1><main>\n{join(parts)}</main></body></html>\n"
    )


def banner(headline: str, detail: str = "", *, good: bool = False) -> Html:
    return Html(f'<div class="banner{" good" * good}"><b>{text(headline)}</b>{paragraph(detail)}</div>\n')


def tiles(figures: Iterable[tuple[str, str]]) -> Html:
    """Large figures, each ``(value, label)``."""
    cells = (f'<div class="tile"><b>{text(value)}</b><span>{text(label)}</span></div>' for value, label in figures)
    return Html(f'<div class="tiles">{"".join(cells)}</div>\n')


def section(title: str, *parts: object, half: bool = False) -> Html:
    """Nothing if the parts are empty. Two ``half`` sections stand side by side."""
    body, opening = join(parts), '<section class="half">' if half else "<section>"
    return Html(f"{opening}<h2>{text(title)}</h2>{body}</section>\n" if body else "")


def card(title: str, tag: str, *parts: object) -> Html:
    return Html(f'<div class="card"><h3>{text(title)} <code class="faint">{text(tag)}</code></h3>{join(parts)}</div>')


def paragraph(value: object, *, faint: bool = False) -> Html:
    opening = '<p class="faint">' if faint else "<p>"
    return Html(f"{opening}{text(value)}</p>" if value else "")


def preformatted(value: object) -> Html:
    return Html(f"<pre>{text(value)}</pre>" if value else "")


def listing(items: Iterable[object]) -> Html:
    body = "".join(f"<li>{text(item)}</li>" for item in items)
    return Html(f"<ul>{body}</ul>" if body else "")


def is_numeric(column: Iterable[str]) -> bool:
    return all(map(_NUMBER.fullmatch, column))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    """Columns of numbers and sizes are aligned right."""
    cells = [[text(cell) for cell in row] for row in rows]
    if not cells:
        return Html("")
    aligns = [' class="n"' * is_numeric(column) for column in zip(*cells, strict=True)]

    def line(tag: str, row: Sequence[str]) -> str:
        return "".join(f"<{tag}{align}>{text(cell)}</{tag}>" for align, cell in zip(aligns, row, strict=True))

    body = "".join(f"<tr>{line('td', row)}</tr>" for row in cells)
    return Html(f"<table><tr>{line('th', headings)}</tr>{body}</table>")


def framed(whole: str, height: int) -> str:
    """A page for a notebook, whose own styles it then neither takes nor changes."""
    return f'<div><iframe sandbox srcdoc="{text(whole)}" style="width:100%;height:{height}px;border:0"></iframe></div>'


def heading(value: str) -> Html:
    return Html(f'<h2 style="margin:12px 0 0;font-size:18px">{text(value)}</h2>\n')
