"""Draws the heat map."""

from collections.abc import Iterator
from itertools import groupby
from typing import TypeVar

from collexport.export.heat_map import LEVELS, HeatMap, Row, level
from collexport.export.page.markup import Html, bar, card, legend, tag
from collexport.export.text import duration

TITLE = "Lost time by rank"
# With more rows than this, those that cost less than this share are thin, and only some have a label.
MAX_ROOMY_ROWS, ROOMY_SHARE = 16, 0.03
LABEL_EVERY = 4
TICKS = 4

T = TypeVar("T")


def heat_card(heat: HeatMap | None, is_live: bool) -> Html:
    if heat is None:
        why = "No collective has been timed yet." if is_live else "This input gives no times to draw."
        return card("heat", TITLE, why)
    count, rows = len(heat.times) - 1, []
    for i, row in enumerate(heat.rows):
        is_thin = len(heat.rows) > MAX_ROOMY_ROWS and not (row.is_culprit or row.share >= ROOMY_SHARE)
        mark = str(i * heat.ranks_in_row) if i % LABEL_EVERY == 0 else ""
        rows.append(_row(row, heat, mark if is_thin else None))
    banding = f"All ranks, {heat.ranks_in_row:,} summed in each row" if heat.ranks_in_row > 1 else None
    ticks = (tag("span", heat.times[round(i * count / TICKS)]) for i in range(TICKS + 1))
    colours = [("l0", f"under {LEVELS[0]:.0%}"), *((f"l{level(s)}", f"{s:.0%}") for s in LEVELS)]
    colours += [("awaited", "others hang for it")] * any(row.awaited for row in heat.rows)
    return card(
        "heat",
        TITLE,
        f"The share of each {duration(heat.column_seconds)} for which a rank held the others up."
        + " Times are UTC." * bool(heat.states),
        tag(
            "div.chart",
            tag("div", _states(heat) if heat.states else None),
            tag("div", (_row(row, heat) for row in heat.singled_out)),
            tag("p.caption", banding),
            tag("div", rows),
            tag("div.row", tag("span"), tag("div.axis", ticks)),
        ),
        legend(*colours, ("unjudged", "not known")),
    )


def _states(heat: HeatMap) -> Html:
    bars = (
        bar(
            f"state.{state}",
            begin / len(heat.states),
            end / len(heat.states),
            f"{state}, {_period(heat, begin, end)}",
        )
        for state, begin, end in _runs(heat.states)
    )
    return tag("div.row.states", tag("span.name", "state"), tag("svg", bars, aria_hidden="true"))


def _row(row: Row, heat: HeatMap, mark: str | None = None) -> Html:
    """A thin row has only a `mark` for a label."""
    count, bars = len(row.cells), []
    for colour, begin, end in _runs([None if share is None else f"l{level(share)}" for share in row.cells]):
        if colour is not None:
            mean = sum(share or 0 for share in row.cells[begin:end]) / (end - begin)
            hint = f"{row.label}: {mean:.0%}, {_period(heat, begin, end)}"
            bars.append(bar(colour, begin / count, end / count, hint))
    if row.awaited:
        bars.append(bar("awaited", 1 - row.awaited / count, 1, f"{row.label}: others hang for it"))
    total = "hang" if row.awaited else f"{row.share:.0%}"
    name = (tag("b", row.label), " ", row.node)
    return tag(
        "div.row" + ".culprit" * row.is_culprit + ".thin" * (mark is not None),
        tag("span.name", name if mark is None else mark, title=f"{row.label} {row.node}"),
        tag("svg.unjudged", bars, role="img", aria_label=f"{row.label}: {total}"),
        tag("span.sum", total if mark is None else None, title="of all the time shown"),
    )


def _runs(values: list[T]) -> Iterator[tuple[T, int, int]]:
    """Equal neighbours are drawn as one."""
    begin = 0
    for value, same in groupby(values):
        yield value, begin, (end := begin + len(list(same)))
        begin = end


def _period(heat: HeatMap, begin: int, end: int) -> str:
    return f"{heat.times[begin]} to {heat.times[end]}"
