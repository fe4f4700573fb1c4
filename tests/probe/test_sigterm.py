"""A rank promises its agent a notice of SIGTERM only while it can give one."""

import subprocess
import sys

SOURCE = """
import signal
from collexport.probe.transport.exit_notices import exit_notices
exit_notices.install()
print(exit_notices.got_sigterm())
previous = signal.signal(signal.SIGTERM, lambda *_: None)
print(exit_notices.got_sigterm())
signal.signal(signal.SIGTERM, previous)
print(exit_notices.got_sigterm())
"""


def test_a_job_that_restores_the_default_handler_may_be_stopped_without_a_notice():
    output = subprocess.check_output([sys.executable, "-c", SOURCE], text=True)
    assert output.split() == ["False", "False", "None"]
