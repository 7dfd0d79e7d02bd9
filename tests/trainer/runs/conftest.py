import pytest

from trainer.store import search_plot


@pytest.fixture
def no_pictures(monkeypatch):
    """Drawing posthoc.png takes longer than the search that it shows."""
    monkeypatch.setattr(search_plot, "draw", lambda *_: None)
