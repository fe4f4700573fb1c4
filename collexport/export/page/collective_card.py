"""Draws one costly collective: who came when, and the GC pause that made one late."""

from collections.abc import Mapping

from collexport.analysis.cost_history import CostHistory
from collexport.analysis.example_collective import Arrivals, Visit
from collexport.export.heat_map import time_at
from collexport.export.page.markup import Html, bar, card, legend, tag
from collexport.export.text import duration
from collexport.protocol.events import SECOND_NS
from collexport.report import Report

# Room on both sides of the picture, as a share of its width.
MARGIN = 0.04
# A bar is never narrower than this share, or a quick transfer would not show.
MIN_WIDTH = 0.004
MIN_LABELLED_WIDTH = 0.4


def collective_card(report: Report, chronicle: CostHistory | None) -> Html | None:
    finding = next((f for f in report.findings if f.kind in ("straggler", "rotating")), None)
    # Beside trouble of another kind, a rank that was once late would look like the culprit.
    is_in_trouble = report.findings or report.ranks_reporting < report.world_size
    if chronicle is None or (finding is None and is_in_trouble):
        return None
    if (shown := chronicle.costliest.example_of(finding)) is None:
        return None
    nodes = {info.rank: info.node for info in report.ranks}
    story = f"Rank {shown.late_rank} came late, which cost the job {_length(shown.delay_ns)}."
    if shown.pauses:
        pause = shown.pauses[0]
        story += f" A generation-{pause.generation} GC pause of {_length(pause.end_ns - pause.start_ns)}"
        story += f", set off at {pause.where}, held it up." if pause.where else " held it up."
    if finding is None:
        story += " Somebody is always last: that alone is no finding."
    unshown = shown.size - len(shown.visits)
    return card(
        "collective",
        "One costly collective",
        f"{shown.name}, at {time_at(chronicle, shown.last_ns)}",
        tag("p.story", story),
        _chart(shown, nodes, is_blamed=finding is not None and shown.late_rank in finding.ranks),
        tag(
            "p.caption",
            f"{unshown:,} more ranks came after the first of these, and before the rest."
            if unshown
            else None,
        ),
        legend(
            ("working", "on its way"),
            *[("pause", "GC pause")] * bool(shown.pauses),
            ("arrival", "arrival"),
            ("waiting", "waiting"),
            ("transfer", "transfer"),
        ),
    )


def _chart(shown: Arrivals, nodes: Mapping[int, str], is_blamed: bool) -> Html:
    first_ns = min(visit.start_ns for visit in shown.visits)
    begin_ns = min([first_ns, *(pause.start_ns for pause in shown.pauses)])
    end_ns = max(shown.last_ns, *(visit.end_ns or 0 for visit in shown.visits))

    def at(time_ns: int) -> float:
        return MARGIN + (1 - 2 * MARGIN) * (time_ns - begin_ns) / max(1, end_ns - begin_ns)

    def span(colour: str, name: str, from_ns: int, to_ns: int) -> Html:
        return bar(
            colour,
            at(from_ns),
            max(at(to_ns), at(from_ns) + MIN_WIDTH),
            f"{name}: {_length(to_ns - from_ns)}",
        )

    def row(visit: Visit) -> Html:
        is_late = visit.rank == shown.late_rank
        waited_ns = max(visit.start_ns, min(shown.last_ns, visit.end_ns or shown.last_ns))
        bars = [bar("working", 0, at(visit.start_ns)), span("waiting", "waiting", visit.start_ns, waited_ns)]
        if visit.end_ns is not None and visit.end_ns >= waited_ns:
            bars.append(span("transfer", "transfer", waited_ns, visit.end_ns))
        for pause in shown.pauses if is_late else ():
            bars.append(
                span("pause", f"generation-{pause.generation} GC pause", pause.start_ns, pause.end_ns)
            )
            if at(pause.end_ns) - at(pause.start_ns) > MIN_LABELLED_WIDTH:
                bars.append(
                    tag("text", "GC pause", x=f"{at((pause.start_ns + pause.end_ns) // 2):.1%}", y="50%")
                )
        bars.append(tag("circle.arrival", cx=f"{at(visit.start_ns):.2%}", cy="50%", r=4.5))
        lateness = f"+{_length(visit.start_ns - first_ns)}" if visit.start_ns > first_ns else "first"
        return tag(
            "div.row" + ".culprit" * (is_late and is_blamed),
            tag(
                "span.name",
                tag("b", f"rank {visit.rank}"),
                " ",
                nodes.get(visit.rank),
                title=nodes.get(visit.rank),
            ),
            tag("svg", bars, role="img", aria_label=f"rank {visit.rank}: {lateness}"),
            tag("span.sum", lateness),
        )

    return tag("div.chart.arrivals", map(row, shown.visits))


def _length(nanoseconds: int) -> str:
    return duration(nanoseconds / SECOND_NS)
