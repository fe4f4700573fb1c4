"""What a job's size must not blow up: its series, and the replies to its ranks."""

import json
from collections import Counter
from dataclasses import replace

from prometheus_client.parser import text_string_to_metric_families

from collexport.export import metrics, worst_ranks
from collexport.export.worst_ranks import WorstRanks
from collexport.hub.jobs.registry import Jobs
from collexport.hub.jobs.reply_cache import MAX_TABLE_AGE_NS, MAX_TABLE_RANKS, ReplyCache
from collexport.probe.transport.report_cache import ReportCache
from collexport.protocol import rank_table
from collexport.protocol.wire import Reply
from collexport.report import RankInfo, Report
from tests.hub.feeding import feed, with_pauses
from tests.simulation.probes import job_info


def samples(jobs):
    families = text_string_to_metric_families(metrics.render(jobs.views()).decode())
    return [sample for family in families for sample in family.samples]


def totals(found):
    sums = Counter()
    for sample in found:
        if "rank" in sample.labels and sample.name.endswith("_total"):
            sums[sample.name] += sample.value
    return {name: round(value, 6) for name, value in sums.items()}


def test_above_the_limit_only_the_worst_ranks_have_series_and_the_rest_are_summed(monkeypatch):
    feed(jobs := Jobs(shared=True), with_pauses(culprit=21), job_info(size=32))
    every = samples(jobs)
    assert (
        max(Counter(sample.labels.get("rank") for sample in every if "rank" in sample.labels).values()) <= 20
    )

    monkeypatch.setattr(metrics, "MAX_RANKS", 16)
    few = samples(jobs)
    ranks = {sample.labels["rank"] for sample in few if "rank" in sample.labels}
    assert {"21", "other"} <= ranks
    assert len(ranks) < 8
    assert [s for s in few if s.labels.get("rank") == "21"] == [
        s for s in every if s.labels.get("rank") == "21"
    ]
    assert totals(s for s in few if s.labels.get("rank") == "other") == totals(every)


def test_the_shared_counters_grow_by_just_what_their_ranks_add(monkeypatch):
    monkeypatch.setattr(worst_ranks, "MAX_LISTED", 2)
    worst, calls, seen = WorstRanks(), [100, 200, 300, 400], []

    def counts(rank):
        return [("calls", calls[rank])]

    for wanted in ([0], [1], [], [2, 1], [0, 3, 2]):
        worst.want(wanted, counts)
        seen.append((sorted(worst.listed), dict(worst.rest([("calls", sum(calls))], counts))["calls"]))
        calls = [count + 1 for count in calls]
    assert seen == [([0], 1000), ([0, 1], 1003), ([0, 1], 1005), ([1, 2], 1007), ([0, 3], 1009)]


def report_of(size, collectives=0):
    alike = {"host": "host", "collectives": collectives, "dropped": 0, "capture": "native", "timing": "host"}
    ranks = tuple(RankInfo(rank=rank, node=f"node-{rank // 8}", pid=rank, **alike) for rank in range(size))
    return Report(run_id="run", generated_at="now", state="healthy", summary="", ranks=ranks)


def test_a_rank_has_the_whole_table_although_it_is_seldom_sent():
    cache, latest = ReplyCache(), ReportCache(job_info(size=4096))

    def reply_bytes(report, now_ns):
        head, ranks = cache.for_rank(report, latest.etag, now_ns)
        text = json.dumps(vars(Reply(0, 1, False, False, head, [], ranks)))
        latest.update(Reply(**json.loads(text)), 1)
        return len(text)

    for size in (rank_table.MAX_INLINE_RANKS, 4000, 4096):
        assert reply_bytes(report_of(size), 0) < 100_000
        assert latest.report == report_of(size)
    assert reply_bytes(report_of(4096, collectives=7), 1) < 1000
    assert latest.report == report_of(4096)
    reply_bytes(report_of(4096, collectives=9), MAX_TABLE_AGE_NS)
    assert latest.report == report_of(4096, collectives=9)


def test_the_ranks_of_a_very_large_job_get_no_table():
    report = replace(report_of(MAX_TABLE_RANKS + 1), world_size=MAX_TABLE_RANKS + 1)
    head, table = ReplyCache().for_rank(report, "none", 0)
    assert (head["ranks"], table) == ([], None)
