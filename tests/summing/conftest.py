import pytest

from collexport.hub.summing import selection


@pytest.fixture
def few_tracked(monkeypatch):
    """A job of some dozen ranks is then treated as one of thousands would be."""
    monkeypatch.setattr(selection, "MAX_WHOLE_RANKS", 8)
    monkeypatch.setattr(selection, "FEW_AT_A_PLACE", 8)
