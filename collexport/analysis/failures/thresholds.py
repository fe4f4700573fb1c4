"""Holds the thresholds by which hangs, mismatches and exits are judged, and the bounds on their memory."""

from collexport.protocol.events import MILLISECOND_NS, SECOND_NS

# A rank in a shorter wait than this is still moving.
MIN_WAIT_NS = SECOND_NS
# A verdict waits this long for what other ranks have yet to report. A rank that takes longer is silent.
MAX_BATCH_AGE_NS = 3 * SECOND_NS
# Beyond its limit, a hang waits this long for the two stacks that show its cause.
STACK_GRACE_NS = 3 * SECOND_NS // 2
# Saving and compiling are slow, but they end, so such a rank gets this many times as long.
BUSY_FACTOR = 10
# A call that failed after this share of its time limit timed out, and its rank was waiting until then.
TIMED_OUT_SHARE = 0.9
# Where no rank waits for another, nothing can time out, and a shorter pause may just be a step.
MIN_STANDSTILL_NS = 10 * SECOND_NS

# Waits that recur vary in length, so only one that is this many times as long as those is a hang.
LONGER_FACTOR = 3
# A wait that has not recurred within this many times its length was a single event.
RECURRENCE_FACTOR = 50

# A rank that makes calls this long after a mismatch has survived it, so the mismatch explains no later hang.
AFTERMATH_NS = 10 * SECOND_NS

# Ranks that end in the same way within this long tie. Processes take unequal times to be torn down or to
# reach the same error, and a scheduler does not signal all nodes at the same moment.
EXIT_TIE_NS = SECOND_NS
# After the first rank has gone, the others get this long to show whether they go the same way. It is less
# than a tie so that a rank which has raised an exception is still there to log the verdict.
EXIT_GRACE_NS = 600 * MILLISECOND_NS

# These bound the memory. Beyond each, the least recently used entry is forgotten.
MAX_OPEN_CALLS = 1024  # for each rank
MAX_CHANNELS = 1024  # for each rank
MAX_UNDESCRIBED_CALLS = 32_768  # for each rank; as many as its queue holds by default
MAX_WAITING_CALLS = 100_000  # those whose collectives lack a member
MAX_PLACES = 64  # of long waits, of diverging call sites, and in a finding's evidence
KEPT_STACKS = 6  # for each rank
