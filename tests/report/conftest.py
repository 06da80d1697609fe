import pytest

from testing import reports
from testing.helpers import picture


@pytest.fixture(scope="package")
def browser():
    with reports.chromium() as chrome:
        yield chrome


@pytest.fixture(scope="package")
def small(tmp_path_factory):
    """For `write_run`. Pictures differ between neighbouring steps."""
    folder = tmp_path_factory.mktemp("pictures")
    for number in range(7):
        picture(number, (32, 32)).save(folder / f"{number}.png")
    return lambda step, number: folder / f"{(step + number) % 7}.png"


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing the charts takes most of a page's time."""
    from orchestrator.report import charts

    monkeypatch.setattr(charts, "_svg", lambda figure: "<svg></svg>")
