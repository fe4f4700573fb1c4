"""Queries a timeline with Perfetto's own trace processor, in the build that comes with its web UI."""

import subprocess
from pathlib import Path

from tests.harness import PATIENCE_SECONDS
from tests.requirements import missing_requirement

HERE = Path(__file__).parent
PREFIX = HERE.parents[1] / ".tools" / "perfetto"


def query(node, trace, *statements):
    """Returns the rows of each statement."""
    from perfetto.common.query_result_iterator import QueryResultIterator
    from perfetto.trace_processor.platform import PlatformDelegate
    from perfetto.trace_processor.protos import ProtoFactory

    if (engine := next(PREFIX.glob("**/engine_bundle.js"), None)) is None:
        missing_requirement("Perfetto is not installed: run .ci/install-programs")
    stream = ProtoFactory(PlatformDelegate()).TraceProcessorRpcStream
    requests = stream()
    requests.msg.add(request="TPM_APPEND_TRACE_DATA", append_trace_data=trace)
    requests.msg.add(request="TPM_FINALIZE_TRACE_DATA")
    for statement in statements:
        requests.msg.add(request="TPM_QUERY_STREAMING").query_args.sql_query = statement
    done = subprocess.run(
        [node, HERE / "trace_processor.js", engine.parent],
        input=requests.SerializeToString(),
        capture_output=True,
        timeout=PATIENCE_SECONDS,
    )
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    appended, _, *replies = stream.FromString(done.stdout).msg
    assert appended.append_result.error == ""
    results = [reply.query_result for reply in replies]
    assert [result.error for result in results] == [""] * len(statements)
    rows = (QueryResultIterator(result.column_names, result.batch) for result in results)
    return [[tuple(vars(row).values()) for row in each] for each in rows]
