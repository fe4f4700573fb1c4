"""Decides which of the attributed delays are findings, and puts those into words."""
