"""Gives each new finding to the webhook, if there is one, and says once per job when that fails."""

import logging
import time
from weakref import WeakSet

from collexport.export.webhook import Webhook, message
from collexport.hub.jobs.job import Job

# How long an ending hub waits for the webhook.
FLUSH_SECONDS = 2.0


class Notifying:
    def __init__(self, url: str | None) -> None:
        self._webhook = Webhook(url) if url else None
        self._failed: WeakSet[Job] = WeakSet()

    @property
    def is_idle(self) -> bool:
        return self._webhook is None or self._webhook.is_idle

    def offer(self, job: Job) -> None:
        def on_failure(reason: str) -> None:
            job.webhook_problem = job.webhook_problem or (
                f"the webhook did not take a finding ({reason}). Check the hub's COLLEXPORT_WEBHOOK."
            )

        if self._webhook is not None:
            for finding in job.new_findings:
                self._webhook.post(message(job.report, finding), on_failure)
        if job.webhook_problem and job not in self._failed:
            self._failed.add(job)
            job.log.say(job.webhook_problem)
            # A job that has died no longer reads its log.
            logging.getLogger("collexport").warning("collexport: run %s: %s", job.run_id, job.webhook_problem)

    def flush(self) -> None:
        deadline = time.monotonic() + FLUSH_SECONDS
        while not self.is_idle and time.monotonic() < deadline:
            time.sleep(0.02)
