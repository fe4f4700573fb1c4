"""Reads other tools' files into a Trace, and gives that to the analysis as events."""
