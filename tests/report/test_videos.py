import base64
import re

import numpy as np
from PIL import Image
from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait

import orchestrator
from orchestrator.models import mp4, sampling
from orchestrator.report.gallery import gallery
from orchestrator.report.page import page
from orchestrator.report.samples import Samples
from orchestrator.runfolder import pictures
from testing.helpers import counting
from testing.reports import texts, write_run
from testing.videos import moving_square

PLAYING = "return [...document.querySelectorAll('video')].filter(one => !one.paused && one.currentTime > 0)"


def write_videos(path, steps, frames=None, **options):
    folder = write_run(path, steps, 1, summary={"buckets": {"64x64x9": 5, "64x64": 2}}, **options)
    for step in range(steps + 1):
        pixels = moving_square(9, (64, 64), step + 1) if frames is None else frames
        video = mp4.Video.of(list(map(Image.fromarray, pixels)), 16, {})
        request = sampling.SampleRequest("a fox", 0, video.poster.size, sampling.Guidance(5), 2, frames=9, fps=16)
        poster = sampling.png(video.poster)
        pictures.write(folder, step, [request.settings], lambda _, poster=poster: poster, videos={0: video.content})
    return folder


def embedded(html):
    return list(map(base64.b64decode, re.findall(r"data:video/mp4;base64,([\w+/=]+)", html)))


def test_the_videos_in_view_play_and_follow_the_slider(tmp_path, browser, undrawn):
    def playing(steps):
        def are_those(_):
            return [one.get_attribute("aria-label") for one in browser.execute_script(PLAYING)] == steps

        WebDriverWait(browser, 30, 0.05).until(are_those)

    write_videos(tmp_path / "run", 2)
    browser.get(f"file://{orchestrator.Run(tmp_path / 'run').report()}")
    playing(["Step 0", "Step 2"])
    browser.find_element("id", "slider").send_keys(Keys.LEFT)
    playing(["Step 0", "Step 1"])
    found = browser.execute_script(f"{PLAYING}.map(one => [one.videoWidth, one.loop, one.muted, !!one.poster])")
    assert found == [[64, True, True, True]] * 2
    assert browser.execute_script("return document.documentElement.scrollWidth") <= browser.get_window_size()["width"]
    assert texts(browser, "#buckets span") == ["64x64", "64x64x9"] and browser.get_log("browser") == []


def test_a_comparison_and_its_notebook_cell_have_each_runs_own_file(tmp_path, undrawn):
    folders = [write_videos(tmp_path / name, steps) for name, steps in (("a", 1), ("b", 2))]
    comparison = orchestrator.compare(*map(str, folders))
    last = [(pictures.location(one, step) / "000.mp4").read() for step, one in enumerate(folders, start=1)]
    assert embedded(comparison._repr_html_()) == last
    comparison.report(tmp_path / "both.html")
    assert len(embedded(html := (tmp_path / "both.html").read_text())) == 5 and "media-src data:" in html


def test_videos_that_do_not_compress_stay_within_the_budget_and_are_encoded_once(tmp_path, monkeypatch, undrawn):
    folder = write_videos(tmp_path / "run", 1, np.random.default_rng(0).integers(0, 256, (9, 96, 96, 3), np.uint8))
    monkeypatch.setattr("orchestrator.report.gallery.PAGE_BYTES", 60_000)
    folder.report.write((html := page(folder)).encode())
    assert 3 * 3_000 < sum(map(len, videos := embedded(html))) <= 60_000 and "Videos were made smaller" in html
    assert [len(list(mp4.decoded(one))) for one in videos] == [9] * 3
    with counting(mp4, "decoded") as decoded:
        assert embedded(page(folder)) == videos and not decoded.called


def test_a_video_that_cannot_be_played_leaves_its_poster(tmp_path, monkeypatch):
    def shown():
        made = gallery({0: Samples(folder, folder.read_job())})
        return [bool(one.video) for one in made.rows[0].runs[0].values()], " ".join(made.notes)

    folder = write_videos(tmp_path / "run", 3)
    files = [pictures.location(folder, step) / "000.mp4" for step in range(3)]
    files[0].remove()
    files[1].write(b"damaged")
    files[2].write(files[2].read()[:-60])
    playable, notes = shown()
    assert playable == [False, False, False, True] and "3 videos" in notes
    monkeypatch.setattr(mp4, "is_available", lambda: False)
    playable, notes = shown()
    assert playable == [False] * 4 and "'video' extra" in notes
