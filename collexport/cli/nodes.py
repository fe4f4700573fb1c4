"""Show each node's record across the recorded runs: how often it was to blame, and what that cost."""

import argparse
import json
import re
from dataclasses import asdict
from pathlib import Path

from collexport.cli import options
from collexport.cli.output import CommandError, print_message
from collexport.export import node_table
from collexport.export.text import printable
from collexport.recording.node_history import NodeHistory
from collexport.report import SCHEMA_VERSION

# A job can give its node any name, and the list goes into a command line.
_HOST_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    usage = "a folder of recorded runs, or one run (default: COLLEXPORT_RECORDING_DIR)"
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER", help=usage)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the records as JSON")
    form.add_argument("--exclude", action="store_true", help="print the suspect nodes, for sbatch --exclude")


def run(arguments: argparse.Namespace) -> int:
    default = options.load_settings().recording_dir
    if not (arguments.folders or default):
        raise CommandError("COLLEXPORT_RECORDING_DIR is empty. Give a folder of recorded runs.")
    history = NodeHistory(arguments.folders or filter(Path.exists, [Path(default or "")]))
    try:
        records = history.records()
    except OSError as error:
        problem = f"cannot read {error.filename} ({error.strerror})."
        raise CommandError(f"{problem} Give a folder of recorded runs that you may read.") from None
    if left_out := history.unreadable:
        print_message(
            f"{len(left_out):,} of the runs cannot be read, and are left out. "
            f"`collexport analyze` says why, as for {left_out[0]}."
        )
    if arguments.json:
        print(json.dumps({"schema_version": SCHEMA_VERSION, "nodes": list(map(asdict, records))}, indent=2))
    elif arguments.exclude:
        print(",".join(sorted(r.node for r in records if r.is_suspect and _HOST_NAME.fullmatch(r.node))))
    else:
        where = ", ".join(map(str, arguments.folders or [default]))
        print(node_table.as_text(records) if records else printable(f"No run is recorded in {where}."))
    return 0
