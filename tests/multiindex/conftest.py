import pytest

from lofistream.multiindex.theory import channel, evolution, staircase


@pytest.fixture
def _no_limits(monkeypatch):
    """The theory beside a fit takes longer than these fits do, and has tests of its own."""
    for module in ("message_passing.task", "eigenvectors.spectral_task"):
        monkeypatch.setattr(f"lofistream.multiindex.{module}._limits", lambda *_: {})


@pytest.fixture
def _few_points(monkeypatch):
    """State evolution on a quarter to an eighth of its usual points."""
    for module in (evolution, staircase):
        monkeypatch.setattr(
            module, "channel_for", lambda link, *_: channel.channel_for(link, 2**11)
        )
