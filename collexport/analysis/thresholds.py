"""Holds every threshold by which ranks are named and a job's state is decided.

A span is a share of the window. docs/figures.md says how they were tested.
"""

from collexport.protocol.events import MILLISECOND_NS, SAMPLE_NS, SECOND_NS

# Hangs, mismatches and exits.

# A rank in a shorter wait than this is still moving.
MIN_WAIT_NS = SECOND_NS
# A verdict waits this long for what other ranks have yet to report, such as the stacks that show a cause.
MAX_BATCH_AGE_NS = 3 * SECOND_NS
# Saving and compiling are slow, but they end, so such a rank gets this many times as long.
BUSY_FACTOR = 10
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

# What counts as evidence of a straggler.

# Delays are separate only if they come in different steps and this far apart, or a tenth of a short window.
BUCKET_NS = SECOND_NS
# A delay must have come this often. Unless it is a GC pause or regular, naming a rank takes one more.
MIN_REPEATS = 3
# Delays are regular if their sizes, and the gaps between them, differ by no more than this factor.
REGULAR_RATIO = 1.3
# Full collections and checkpoints can be long and rare, so their repetition may take this many windows.
REMEMBERED_WINDOWS = 3
# No delay counts for more than this many times the largest that repeats, so a one-off counts for little.
OUTLIER_RATIO = 2
# A fault began within the window if that fits its losses this much better than a steady one does.
ONSET_RATIO = 1.1
# What is new is also looked for in this last span alone, since older delays could hide it.
RECENT_SPAN = 1 / 6

# When a loss is a finding.

# Over a short time a few chance delays are a large fraction. So a loss must also be worth reporting if it
# is spread over this span. Half of it is enough for a cause that a noisy machine cannot mimic.
MIN_SPAN = 1 / 2
# A loss must have gone on for this span, or for half of it in GC pauses. A job's first such span is its
# warm-up, in which caches fill and GPU kernels get compiled, and all its delays count as one.
LASTING_SPAN = 1 / 8
# A loss of this many times MIN_LOST_FRACTION is large. It needs neither span if its delays are regular.
# Slow transfers, or a difference in the ranks' waits, must be large to cast doubt on a job's health.
LARGE_RATIO = 2
# A candidate must last this long to become a finding, unless it is regular and large.
CONFIRM_NS = SECOND_NS
# An active finding, or a job that is not healthy, need reach only this share of a threshold to stay so.
HYSTERESIS = 0.7
# A fault is over after this span without a delay, or after this many of its longest gaps.
QUIET_SPAN = 1 / 2
OVERDUE_RATIO = 1.5

# Who is to blame.

# How unlikely a rank's share of the delays must be, given that we look again twice a second. The lower
# bar is for an active finding, and for a job in which no other rank has had such delays.
MAX_CHANCE = 1e-5
SOLE_MAX_CHANCE = 1e-3
# The lead of a fast minority must be this many times its standard error.
MIN_T_VALUE = 8
# A rank is late while it would be waiting anyway if another costs twice as much, and less than this share
# of its own delays holds up all ranks.
MIN_SOLE_SHARE = 0.25
# Ranks are judged as one if they share this much of their delays, and each has this share of the worst's.
MIN_TIED_SHARE = 0.4
MIN_MEMBER_SHARE = 0.3
# Delays rotate if at least this many ranks have a part in them, and none has more than this share. Ranks
# that are judged as one count once.
MIN_ROTATING_RANKS = 3
MAX_ROTATING_SHARE = 0.78
# A rank, or a channel, has a part in a loss if it has this share of the worst one's.
MIN_INVOLVEMENT = 0.1
# A job is healthy only if this share of its critical path could be compared between ranks. No loss is
# extrapolated from less.
MIN_SEEN_SHARE = 0.5
# Sampling and what-ifs begin at this share of a loss that would be reported, so that they are ready in time.
SUSPICIOUS_SHARE = 0.5

# Loaders, hosts, cores and links.

# A loader is at its limit if its workers are busy for this share of the time, or if its rank finds the queue
# empty with this share of the frequency of the rank that does so most.
MAX_BUSY_SHARE = 0.9
MIN_QUEUE_SHARE = 0.25
# A host holds its GPU up at a place in the program if the GPU is idle for this share of the time there.
MIN_EXPOSED_SHARE = 0.25
# A rank that waits for a core this many times as much as the typical rank lacks cores by more than chance.
STARVED_RATIO = 1.4
# A node's load is taken over this long, and is the same if it has grown by less than this factor.
LOAD_NS = 3 * SECOND_NS
LOAD_SLACK = 1.1
# A rank without a core or the GIL does not explain transfers that have slowed by this many times its excess.
MAX_TRANSFER_RATIO = 2

# The cause.

# An excess must have been seen in about ten samples.
MIN_SAMPLED_NS = 10 * SAMPLE_NS
# A cause must explain this share of the excess.
MIN_CAUSE_SHARE = 0.5
# Loading, saving and compiling all run or sleep too, and threads that lack cores spin. With more of
# either than this, `compute` and `blocked` might be true and still mislead.
MAX_RIVAL_SHARE = 0.3
# A line with less of the excess than this is only one of many.
MIN_LINE_SHARE = 0.25

# What slows all ranks alike. These times do not scale with the window.

# A step is a break if it takes this many times as long as most. Breaks are left out of the step time
# unless more than this share of the steps are breaks.
BREAK_RATIO = 2
BREAK_SHARE = 0.1
# A bottleneck must have lasted this long. A slowdown takes longer, since a bottleneck may explain it.
BOTTLENECK_NS = 15 * SECOND_NS
SLOWDOWN_NS = 18 * SECOND_NS
# A loss must exceed what is worth reporting by this many standard errors.
STANDARD_ERRORS = 2
# A slowdown must be this many standard errors, since the best period of a long run was partly luck.
SLOWDOWN_ERRORS = 5
# It is measured against this many periods at least.
MIN_BASELINE_PERIODS = 4
# Steps do other work if their calls or inputs have changed by this share of the change in their time.
WORK_SHARE = 1 / 3

# What the hardware says of itself.

# A GPU is throttled if its clock is below this share of the lowest that its typical peer has had.
SLOW_CLOCK_RATIO = 0.9
# It is hot from this temperature on, if it is also this much hotter than its typical peer.
HOT_CELSIUS, HOTTER_CELSIUS = 85, 10
# A GPU's error explains a failure that began up to this long after it.
GPU_ERROR_NS = 60 * SECOND_NS
# A rank's CPU limit matters from this share of the time on, and its swapping from this many faults a second.
MIN_THROTTLED_SHARE = 0.05
MIN_MAJOR_FAULTS = 20
