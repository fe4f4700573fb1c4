"""Formats the nodes' records for the terminal and for the page."""

from collections.abc import Sequence

from collexport.analysis.node_records import NodeRecord
from collexport.export.text import aligned, duration, printable

COLUMNS = ("node", "runs", "to blame", "cost", "last blamed", "faults")


def row(record: NodeRecord) -> Sequence[str]:
    faults = ", ".join(f"{fault} ({count})" for fault, count in record.faults.items())
    cost = duration(record.lost_seconds) if record.lost_seconds else ""
    last = (record.last_blamed_at or "")[: len("2026-12-25T04:10")].replace("T", " ")
    return [
        *map(printable, (record.node, f"{record.runs:,}", f"{record.runs_to_blame:,}", cost, last, faults))
    ]


def as_text(records: Sequence[NodeRecord]) -> str:
    suspects = [
        printable(f"{record.node} is suspect. In run {record.last_blamed_run_id}, {record.last_finding}.")
        for record in records
        if record.is_suspect
    ]
    return "\n".join([*aligned([COLUMNS, *map(row, records)]), "", *(suspects or ["No node is suspect."])])
