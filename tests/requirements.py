"""Decides what becomes of a test when something that it needs is not installed."""

import os

import pytest


def missing_requirement(reason):
    """Skips the test. In CI, which installs everything, it fails the test."""
    (pytest.fail if os.environ.get("TESTS_MUST_NOT_SKIP") else pytest.skip)(reason)
