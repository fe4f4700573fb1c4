"""Keeps the nodes' records for a shared hub's page, and renews them off the hub's thread."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from collexport.analysis.node_records import NodeRecord
from collexport.recording.node_history import NodeHistory

RENEW_SECONDS = 10.0


class NodeList:
    def __init__(self, root: Path) -> None:
        self._history = NodeHistory([root])
        self._records: Sequence[NodeRecord] = ()
        self._due_at = 0.0

    def latest(self) -> Sequence[NodeRecord]:
        """Returns at once, since the disk may be slow or dead. The page soon asks again."""
        if time.monotonic() >= self._due_at:
            self._due_at = float("inf")
            threading.Thread(target=self._renew, daemon=True).start()
        return self._records

    def _renew(self) -> None:
        with suppress(OSError):  # No run has been recorded yet.
            self._records = self._history.records()
        self._due_at = time.monotonic() + RENEW_SECONDS
