"""Turns the events of a job into a report. It imports no torch, does no I/O and reads no clock."""
