import pytest

from tests.released import stored


@pytest.fixture
def released():
    """The files as the release left them, at `stored.ROOT`."""
    with stored.unpacked():
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "shared_ray" in item.fixturenames:
            item.add_marker(pytest.mark.on_ray)
