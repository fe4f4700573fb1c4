"""Tells a run's analysis what has come, and records just what that has taken."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from collexport.analysis.analyzer import Analyzer
from collexport.analysis.inputs import Arrival, News, Presence
from collexport.analysis.sieve.sieve import Sieve
from collexport.analysis.slow.matching import Collective
from collexport.events import JobInfo
from collexport.recording.recorder import Recorder
from collexport.report import Report


class Telling:
    def __init__(
        self, info: JobInfo, run_id: str, interval_ns: int, recorder: Recorder | None, now_ns: int
    ) -> None:
        self.analyzer = Analyzer(info, run_id)
        self.sieve = Sieve(interval_ns, now_ns)
        self._recorder = recorder
        self.judge(Presence(now_ns, datetime.now(), reporting=0))

    def tell(self, *told: News) -> None:
        for news in told:
            self.analyzer.take(news)
        self._record(told)

    def tell_arrivals(self, arrivals: Mapping[int, Sequence[Arrival]]) -> dict[int, Exception]:
        """Returns, by rank, why some could not be taken. That costs the other ranks nothing.

        They go through each step together, which is much faster than one by one.
        """
        sifted, errors = {}, {}
        for rank, own in arrivals.items():
            try:
                sifted[rank] = [news for arrival in own for news in self.sieve.take(arrival)]
            except Exception as error:
                errors[rank] = error
        taken = []
        for rank, told in sifted.items():
            try:
                for news in told:
                    self.analyzer.take(news)
                    taken.append(news)
            except Exception as error:
                errors[rank] = error
        self._record(taken)
        return errors

    def judge(self, presence: Presence) -> list[Collective]:
        """Renews the report. Returns the collectives that are now judged."""
        report, judged = self.analyzer.judge(presence)
        self.report: Report = report
        if self._recorder:
            self._recorder.write(presence)
            self._recorder.publish(report)
        return judged

    def _record(self, told: Sequence[News]) -> None:
        if self._recorder:
            for news in told:
                self._recorder.write(news)
