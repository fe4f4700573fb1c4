"""A rank promises the hub a notice of SIGTERM only while it can give one."""

import subprocess
import sys

SOURCE = """
import signal, socket
from collexport.probe.transport.sigterm import sigterm
sigterm.install()
ours, hubs = socket.socketpair()
sigterm.notify_on(ours)
print(sigterm.got_sigterm())
previous = signal.signal(signal.SIGTERM, lambda *_: None)
print(sigterm.got_sigterm())
signal.signal(signal.SIGTERM, previous)
print(sigterm.got_sigterm())
"""


def test_a_job_that_restores_the_default_handler_may_be_stopped_without_a_notice():
    output = subprocess.check_output([sys.executable, "-c", SOURCE], text=True)
    assert output.split() == ["False", "False", "None"]
