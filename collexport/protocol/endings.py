"""Declares what a rank's process tells the hub as it ends, when no Python code can run any more."""

from collexport.protocol.wire import INGEST_PATH

# The body of a request to this path is one byte, the exit code.
EXIT_PATH = f"{INGEST_PATH}/exit"
# At SIGTERM, faulthandler writes a stack to the rank's connection. It begins with this line, which no
# batch contains, since JSON escapes line breaks.
SIGTERM_NOTICE = b"Stack (most recent call first):\n"
