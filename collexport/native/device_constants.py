"""The constants by which both kernels read a GPU's events."""

# Two quartz clocks can drift apart by this fraction.
MAX_DRIFT = 100e-6
# Seeing an event takes about this long, so the clocks' offset is never known better.
MIN_UNCERTAINTY_NS = 100_000
# On a device that has not waited, the events before and after a wait are no further apart than this.
BACK_TO_BACK_NS = 100_000
# This many reads wait for a record that a thread has begun to write.
MAX_WRITER_WAITS = 100
