"""Chooses the events that the straggler detector gets when a job makes too many."""
