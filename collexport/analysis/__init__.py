"""Events in, Report out: no torch, no I/O, and no clock of its own."""
