"""Writes, prunes and reads the recordings of runs. docs/recording-format.md describes their format."""
