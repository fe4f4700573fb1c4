"""Run a long-lived hub, for jobs that set COLLEXPORT_HUB to its URL."""

import argparse
import signal
from typing import TYPE_CHECKING

from collexport.cli import options
from collexport.cli.output import INTERRUPTED, CommandError
from collexport.hub.process import port_takeover

if TYPE_CHECKING:
    from collexport.hub.shards.pool import Shards

MAX_SHARDS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--listen", metavar="HOST:PORT", help="where to listen (default: COLLEXPORT_LISTEN)")
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="run the shards on this Ray cluster, or on a new one with 'local'"
    )
    parser.add_argument(
        "--shards", type=int, metavar="N", help="with --ray (default: one for each of its CPUs, up to 8)"
    )


def run(arguments: argparse.Namespace) -> int:
    settings = options.load_settings(listen=arguments.listen)
    if arguments.shards is not None and not (arguments.ray and 1 <= arguments.shards <= MAX_SHARDS):
        raise CommandError(f"--shards takes a number from 1 to {MAX_SHARDS}, and needs --ray.")
    try:
        listener = port_takeover.listen(settings.listen)
    except OSError as error:
        raise CommandError(
            f"cannot listen on {settings.listen} ({error}). Choose another with --listen."
        ) from None
    signals: list[int] = []
    with listener:
        url, is_on_loopback = port_takeover.url_of(listener), port_takeover.is_on_loopback(listener)
        if settings.token is None and not is_on_loopback:
            raise CommandError(
                f"other machines can reach {settings.listen}, so ranks must show a secret. "
                "Set COLLEXPORT_TOKEN here and in the jobs."
            )
        shards = _start_shards(arguments.ray, arguments.shards) if arguments.ray else None
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: signals.append(number))
        # These are imported here to keep the other commands quick.
        from collexport.hub.api import app
        from collexport.hub.jobs.registry import Jobs
        from collexport.hub.process import server
        from collexport.recording.recorder import archive_at

        archive = archive_at(settings.recording_dir, settings.recording_megabytes, url)
        jobs = Jobs(
            shared=True,
            archive=archive,
            webhook=settings.webhook,
            public_url=settings.public_url,
            shards=shards,
        )
        for_readers = app.for_readers(jobs, settings.read_token, is_on_loopback)
        application = app.application(for_readers, app.for_ranks(jobs, settings.token))
        print(f"collexport: serving at {url}", flush=True)
        server.run(jobs, {listener: application}, is_over=lambda: bool(signals))
    return INTERRUPTED if signal.SIGINT in signals else 0


def _start_shards(address: str, count: int | None) -> "Shards":
    from collexport.hub.shards.on_ray import RayShards

    try:
        return RayShards(address, count)
    except ImportError:
        raise CommandError("--ray needs Ray. Install it with `pip install 'collexport[ray]'`.") from None
    except ConnectionError as error:
        raise CommandError(
            f"cannot run shards on Ray at {address} ({error}). Run this on a node of the cluster, "
            "and install the same collexport on all its nodes."
        ) from None
