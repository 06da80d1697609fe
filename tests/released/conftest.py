import pytest

from tests.released import stored


@pytest.fixture
def released():
    """The files as the release left them, at `stored.ROOT`."""
    with stored.unpacked():
        yield
