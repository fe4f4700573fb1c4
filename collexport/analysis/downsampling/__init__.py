"""Chooses the events that the search for stragglers gets when a job makes too many."""
