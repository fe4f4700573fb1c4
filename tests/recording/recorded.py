"""Records simulated jobs."""

from collexport.hub.jobs.registry import Jobs
from collexport.recording.recorder import Archive
from tests.harness import PATIENCE_SECONDS
from tests.hub.feeding import feed


def record(root, program, cap_bytes=10**8, **how):
    """Returns the job, with its recording closed, and what its first rank was given to log."""
    jobs = Jobs(shared=False, archive=Archive(root, cap_bytes, "http://127.0.0.1:1"))
    job, logs = feed(jobs, program, **how)
    job.close()
    job.recorder.join(PATIENCE_SECONDS)
    return job, logs[0]
