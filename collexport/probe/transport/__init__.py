"""Finds the hub, and exchanges batches and reports with it."""
