"""Run a long-lived hub, for jobs that set COLLEXPORT_HUB to its URL."""

import argparse
import signal

from collexport.cli import options
from collexport.cli.output import INTERRUPTED, CommandError
from collexport.hub.process import port_takeover


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--listen", metavar="HOST:PORT", help="where to listen (default: COLLEXPORT_LISTEN)")


def run(arguments: argparse.Namespace) -> int:
    settings = options.load_settings(listen=arguments.listen)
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
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: signals.append(number))
        # These are imported here to keep the other commands quick.
        from collexport.hub.api import app
        from collexport.hub.jobs.registry import Jobs
        from collexport.hub.process import server
        from collexport.recording.recorder import archive_at

        archive = archive_at(settings.recording_dir, settings.recording_megabytes, url)
        jobs = Jobs(shared=True, archive=archive, webhook=settings.webhook, public_url=settings.public_url)
        for_readers = app.for_readers(jobs, settings.read_token, is_on_loopback)
        application = app.application(for_readers, app.for_ranks(jobs, settings.token))
        print(f"collexport: serving at {url}", flush=True)
        server.run(jobs, {listener: application}, is_over=lambda: bool(signals))
    return INTERRUPTED if signal.SIGINT in signals else 0
