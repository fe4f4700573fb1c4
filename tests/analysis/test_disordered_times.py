"""A rank whose GPU timing fails goes on with the host's times, which are earlier than those before them."""

from dataclasses import replace
from itertools import islice

from collexport.analysis.analyzer import Analyzer
from collexport.analysis.inputs import Tick
from collexport.analysis.stragglers.graph.critical_path import CriticalPath
from collexport.protocol.events import SECOND_NS
from collexport.recording.replay import _RecordReader
from collexport.recording.runs import Run
from tests.harness import ROOT


def test_the_walk_back_along_the_waits_ends(monkeypatch):
    walk, lengths = CriticalPath._walk, []

    def bounded_walk(*arguments):
        lengths.append(len(path := list(islice(walk(*arguments), 1000))))
        return path

    monkeypatch.setattr(CriticalPath, "_walk", bounded_walk)
    run = Run(ROOT / "tests" / "recording" / "gpu-timing-fails")
    analyzer = Analyzer(run.manifest.job, "run")
    for record in _RecordReader(run, lambda *_: None):
        if isinstance(record, Tick):
            analyzer.tick(last := record)
        else:
            analyzer.ingest(record)
    analyzer.tick(replace(last, now_ns=last.now_ns + SECOND_NS, whole_until_ns=last.now_ns + SECOND_NS))
    assert 0 < max(lengths) < 1000
