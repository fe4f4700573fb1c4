"""Check this node's network settings or, under a launcher, the links between the ranks."""

import argparse
import json
import os
from contextlib import suppress
from functools import partial

from collexport.cli import options
from collexport.cli.output import FINDING, INCONCLUSIVE, NO_FINDING, CommandError, print_message
from collexport.doctor import node_check
from collexport.doctor.launcher_env import Launch, launch_of
from collexport.doctor.report import Checkup
from collexport.network.host import Host, this_host
from collexport.network.interface_selection import BACKENDS

MAX_RANK = 2**20
MAX_TIMEOUT_SECONDS = 3000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the result as JSON")
    form.add_argument("--export", action="store_true", help="print settings for the shell's eval")
    parser.add_argument(
        "--backend", choices=BACKENDS, help="by default both; for links, nccl if there is a GPU"
    )
    parser.add_argument(
        "--group",
        type=_parse_ranks,
        action="append",
        default=[],
        metavar="RANKS",
        help="under a launcher, also check an all-reduce among these, such as 0,2 or 4-7; may be repeated",
    )
    parser.add_argument(
        "--timeout", type=_parse_timeout, default=20, metavar="SECONDS", help="the limit for each step"
    )
    options.add_fail_on(parser)


def run(arguments: argparse.Namespace) -> int:
    if (host := this_host()) is None:
        raise CommandError("the interfaces cannot be listed here. doctor needs Linux, and a netlink socket.")
    backends = [arguments.backend] if arguments.backend else list(BACKENDS)
    if arguments.export:
        for line, remark in node_check.exports(host, backends):
            if line:
                print(line)
            if remark:
                print_message(remark)
        return NO_FINDING
    try:
        launch = launch_of(os.environ)
    except ValueError as error:
        raise CommandError(error) from None
    if launch is not None:
        _check_links(launch, host, arguments)
    if arguments.group:
        raise CommandError("--group needs ranks. Run `torchrun … -m collexport doctor --group …`.")
    return _print_result(node_check.run(host, options.load_settings().node_name, backends), arguments)


def _check_links(launch: Launch, host: Host, arguments: argparse.Namespace) -> None:
    if (highest := max(map(max, arguments.group), default=0)) >= launch.size:
        raise CommandError(f"--group names rank {highest}, and the launch has ranks 0 to {launch.size - 1}.")
    try:
        from collexport.doctor.link_check import LinkCheck
    except ImportError as error:
        raise CommandError(
            f"the links cannot be checked ({error}). Run doctor with the job's Python."
        ) from None
    check = LinkCheck(launch, arguments.backend, arguments.timeout)
    print_result = partial(_print_result, arguments=arguments)
    code = check.run(host, options.load_settings(), arguments.group, print_result)
    os._exit(code)  # A step may still hang on its thread, and the backend's destructor would wait for it.


def _print_result(checkup: Checkup, arguments: argparse.Namespace) -> int:
    print(json.dumps(checkup.to_dict(), indent=2) if arguments.json else checkup.as_text(), flush=True)
    if any(finding.kind in arguments.fail_on for finding in checkup.findings):
        return FINDING
    return INCONCLUSIVE if checkup.error else NO_FINDING


def _parse_ranks(text: str) -> list[int]:
    ranks: set[int] = set()
    for part in text.split(","):
        first, dash, last = part.strip().partition("-")
        last = last if dash else first
        if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last) <= MAX_RANK):
            raise argparse.ArgumentTypeError(f"{text!r} is no list of ranks, such as 0,2 or 4-7")
        ranks.update(range(int(first), int(last) + 1))
    return sorted(ranks)


def _parse_timeout(text: str) -> float:
    with suppress(ValueError):
        if 0 < (seconds := float(text)) <= MAX_TIMEOUT_SECONDS:
            return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is no number of seconds up to {MAX_TIMEOUT_SECONDS}")
