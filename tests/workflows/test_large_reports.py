"""The report and the comparison of 100,000 steps and 50 grids of 1,024 px pictures, in Chromium."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from selenium.webdriver import Keys

import orchestrator
from testing.reports import LAPTOP, MARKUP, PHONE, assert_sound, chromium, set_width, texts, write_run

PROMPTS = [MARKUP, "a photograph of a fox, " * 40]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One prompt has noise, which compresses worst. The other has a photograph, where there are any."""
    folder = tmp_path_factory.mktemp("large")
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1024, 1024, 3), np.uint8))
    photos = sorted(Path(os.environ.get("ORCHESTRATOR_TEST_IMAGES", folder), "photos").rglob("*.jpg"))
    for number, image in enumerate([noise, ImageOps.fit(Image.open(photos[0]), noise.size) if photos else noise]):
        image.save(folder / f"{number}.png", compress_level=0)
    for name, rate, prompts in (("a", 1e-4, PROMPTS), ("b", 3e-4, PROMPTS[:1])):
        settings = {"train.learning_rate": rate}
        write_run(folder / name, 100_000, 2000, prompts, lambda _, n: folder / f"{n}.png", settings=settings)
    return folder / "a", folder / "b"


@pytest.fixture(scope="module")
def browser():
    with chromium() as chrome:
        yield chrome


@pytest.mark.parametrize("kind", ["report", "comparison"])
def test_the_page_is_under_25_mb_fits_a_laptop_and_a_phone_and_keeps_text_as_text(runs, browser, kind):
    page = Path(orchestrator.Run(runs[0]).report() if kind == "report" else orchestrator.compare(*runs).report(runs[0]))
    assert 5e6 < page.stat().st_size < 25e6
    for width in (LAPTOP, PHONE):
        set_width(browser, width)
        browser.get(page.as_uri())
        assert_sound(browser, width)
        assert texts(browser, ".prompt") == [prompt.strip() for prompt in PROMPTS]
        assert MARKUP in texts(browser, "#warnings")[0] and "made smaller" in texts(browser, "#notes")[0]
        assert browser.execute_script("return steps") == list(range(0, 100_001, 2000))
        browser.find_element("id", "slider").send_keys(Keys.HOME, Keys.RIGHT)
        assert texts(browser, ".steps small") == ["Step 2,000"] * (2 if kind == "report" else 3)
    if kind == "report":
        assert "Lowest at step 50,000" in texts(browser, "#best")[0] and MARKUP in texts(browser, "#skipped td")
