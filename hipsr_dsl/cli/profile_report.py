"""A kernel's profile, as a table or as a page."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

from hipsr_dsl.backends.amd.clocks import Unit
from hipsr_dsl.cli.terminal import counted, print_table, size_text
from hipsr_dsl.cli.text import print_message
from hipsr_dsl.jit.profiling import LineCost, Profile

_HEADINGS = [
    "line",
    "instructions",
    "transactions",
    "conflicts",
    *(f"{unit} clocks" for unit in Unit),
    "source",
]
_STYLE = """
:root { color-scheme: light dark; font-family: system-ui, sans-serif }
table { border-collapse: collapse }
th, td { padding: .2em .6em; text-align: right; vertical-align: top; border-bottom: 1px solid #8884 }
th:nth-last-child(-n + 2), td:nth-last-child(-n + 2) { text-align: left }
td { font-family: monospace; white-space: pre }
pre { margin: 0; max-height: 24em; overflow: auto }
"""


class Row(NamedTuple):
    cells: list[str]
    share: float  # Of the busiest unit's clocks.
    assembly: list[str]


class Report(NamedTuple):
    title: str
    summary: list[str]
    rows: list[Row]


def report_of(title: str, profile: Profile, resources: Mapping[str, int]) -> Report:
    clocks, bound, shares = profile.estimate
    busiest = max(shares, key=shares.__getitem__)
    limit = f"the {bound} unit" if bound else "latency, with too few waves to keep a unit busy"
    summary = [
        f"Bound by {limit}. About {clocks:,.0f} clocks in all, by the model.",
        f"Busy: {', '.join(f'{unit} {share:.0%}' for unit, share in shares.items())}.",
        f"{resources['vgprs']} VGPRs, {counted(resources['spills'], 'spill')}, "
        f"{size_text(resources['lds_bytes'])} of LDS, occupancy {resources['occupancy']}.",
        f"Figures are for one wave, averaged over {counted(profile.sampled, 'simulated program')}.",
        *["A program waited for others, and was counted only up to there."] * (not profile.is_complete),
    ]
    total = sum(cost.clocks[busiest] for cost in profile.lines.values()) or 1
    lines = sorted(profile.lines.items(), key=lambda item: item[0] or ("", 0))
    rows = [
        Row(
            _cells(*line or ("", 0), cost),
            cost.clocks[busiest] / total,
            [f"{_figure(n):>6}  {x}" for x, n in cost.assembly],
        )
        for line, cost in lines
    ]
    return Report(title, summary, rows)


def _cells(file: str, line: int, cost: LineCost) -> list[str]:
    figures = map(_figure, (cost.instructions, cost.transactions, cost.conflicts, *cost.clocks.values()))
    if not line:
        return ["-", *figures, "(setting up)"]
    source = linecache.getline(file, line).strip().expandtabs(4)
    return [f"{visible(os.path.basename(file))}:{line}", *figures, visible(source)]


def visible(text: str) -> str:
    """With escapes for the characters that would steer a terminal, or that UTF-8 cannot hold."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 or number == int(number) else f"{number:.1f}"


def print_report(report: Report) -> None:
    print_message("\n".join([report.title, *report.summary, ""]), sys.stdout)
    if report.rows:
        print_table([row.cells for row in report.rows], _HEADINGS, optional=["scalar clocks", "instructions"])
        print()


def as_html(reports: Sequence[Report]) -> str:
    head = f'<!doctype html>\n<meta charset="utf-8">\n<title>hipsr profile</title>\n<style>{_STYLE}</style>'
    return "\n".join([head, *map(_section, reports), ""])


def _section(report: Report) -> str:
    headings = "".join(f"<th>{heading}</th>" for heading in (*_HEADINGS, "assembly, and how often it runs"))
    table = ["<table>", f"<tr>{headings}</tr>", *map(_row, report.rows), "</table>"] if report.rows else []
    summary = "<br>".join(map(escape, report.summary))
    return "\n".join([f"<h2>{escape(report.title)}</h2>", f"<p>{summary}</p>", *table])


def _row(row: Row) -> str:
    cells, listing = (
        "".join(f"<td>{escape(cell)}</td>" for cell in row.cells),
        escape("\n".join(row.assembly)),
    )
    summary = f"<summary>{counted(len(row.assembly), 'instruction')}</summary>"
    assembly = f"<details{' open' * (row.share > 0.1)}>{summary}<pre>{listing}</pre></details>"
    return f'<tr style="background: rgb(255 128 0 / {row.share / 2:.2f})">{cells}<td>{assembly}</td></tr>'
