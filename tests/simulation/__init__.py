"""Seeded, simulated jobs of any size, for the tests of the analysis and for the accuracy benchmark."""
