"""Run a long-lived hub, for jobs that set COLLEXPORT_HUB to its URL."""

import argparse
import signal

from collexport.cli.exit_codes import INTERRUPTED, CommandError, settings
from collexport.hub.process import port_takeover


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--listen", metavar="HOST:PORT", help="where to listen (default: COLLEXPORT_LISTEN)")


def run(arguments: argparse.Namespace) -> int:
    chosen = settings(listen=arguments.listen)
    try:
        listener = port_takeover.listen(chosen.listen)
    except OSError as error:
        raise CommandError(
            f"cannot listen on {chosen.listen} ({error}). Choose another with --listen."
        ) from None
    signals: list[int] = []
    with listener:
        if chosen.token is None and not port_takeover.is_on_loopback(listener):
            raise CommandError(
                f"other machines can reach {chosen.listen}, so ranks must show a secret. "
                "Set COLLEXPORT_TOKEN here and in the jobs."
            )
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: signals.append(number))
        # Imported here to keep the other commands quick.
        from collexport.hub.api import app
        from collexport.hub.jobs.registry import Jobs
        from collexport.hub.process import server
        from collexport.recording.recorder import archive_at

        archive = archive_at(chosen.recording_dir, chosen.recording_megabytes, port_takeover.url_of(listener))
        jobs = Jobs(shared=True, archive=archive, webhook=chosen.webhook)
        application = app.application(
            app.for_readers(jobs, chosen.read_token, port_takeover.is_on_loopback(listener)),
            app.for_ranks(jobs, chosen.token),
        )
        print(f"collexport: serving at {port_takeover.url_of(listener)}", flush=True)
        server.run(jobs, {listener: application}, is_over=lambda: bool(signals))
    return INTERRUPTED if signal.SIGINT in signals else 0
