"""The report of a run that is still training: the driver's writes, and the open page."""

import json
import sys
import threading
import time
from unittest import mock

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait

from orchestrator import Run
from orchestrator.driver import reporting
from orchestrator.report import refresh
from orchestrator.report.page import page
from orchestrator.runfolder import RunFolder
from orchestrator.storage import Location
from testing.helpers import write
from testing.reports import LAPTOP, set_width, texts, write_pictures, write_run

RUNNING = {"status": "running"}
HOLD_THE_RELOAD = """const later = setTimeout;
window.setTimeout = (call, ms) => call.name === "reloadWhenIdle" && ms > 1000 ? window.due = call : later(call, ms);"""


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(refresh, "pause_after", lambda seconds: 0.02)


def until(condition):
    return WebDriverWait(None, 120, 0.02).until(lambda _: condition())


def test_the_pause_keeps_the_reports_share_of_the_time_small():
    assert all(took / (took + refresh.pause_after(took)) <= 0.0501 for took in (0.1, 1, 2, 30, 1000))


def test_the_driver_writes_the_page_in_object_storage_and_not_before_the_first_step(tmp_path, small, s3, hasty):
    write_run(path := tmp_path / "run", 4, 2, ["a fox"], small, summary=RUNNING | {"time": 1, "steps": 9})
    folder = RunFolder(Location.parse(s3.upload(path, "live-report")))
    folder.launch.write(b"mine")
    has_stepped = mock.Mock(return_value=False)
    with reporting.live_report(folder, "mine", lambda: True, has_stepped):
        until(lambda: has_stepped.call_count > 2)
        assert not folder.report.exists()
        has_stepped.return_value = True
        until(folder.report.exists)
    html = folder.report.read().decode()
    assert "It is running." in html and "data-written" in html and html.count("data:image/webp") == 4
    assert "The curves reach step 4" in html


@pytest.mark.parametrize("what", ["ends", "loses its claim", "is taken over"])
def test_no_page_is_written_once_the_run(tmp_path, monkeypatch, hasty, what):
    """A shell stands in for Python. It prints its page once the file `go` exists."""
    script = f"#!/bin/sh\ncd '{tmp_path}'; touch began; until [ -e go ]; do sleep 0.01; done; rm go began; echo page"
    write(tmp_path / "python", script).chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    folder, has_claim = RunFolder(Location.parse(tmp_path / "run")), mock.Mock(return_value=True)
    folder.launch.write(b"mine")
    with reporting.live_report(folder, "mine", has_claim, lambda: True):
        write(tmp_path / "go", "")
        until(folder.report.exists)
        until((tmp_path / "began").exists)
        folder.report.write(b"later")
        if what != "ends":
            has_claim.return_value = what != "loses its claim"
            folder.launch.write(b"another's" if what == "is taken over" else b"mine")
            asked = has_claim.call_count
            write(tmp_path / "go", "")
            until(lambda: has_claim.call_count > asked + (what == "loses its claim"))
    assert folder.report.read() == b"later" and "report" not in [one.name for one in threading.enumerate()]


def test_the_open_page_follows_the_run_keeps_its_place_and_stops_at_the_end(tmp_path, browser, small, undrawn):
    folder = write_run(path := tmp_path / "run", 3, 1, ["a fox"], small, summary=RUNNING)
    folder.report.write(page(folder).encode())
    set_width(browser, LAPTOP)
    holding = browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": HOLD_THE_RELOAD})
    browser.get((path / "report.html").as_uri())
    browser.execute_cdp_cmd("Page.removeScriptToEvaluateOnNewDocument", holding)
    browser.execute_script(
        "slider.value = 1; slider.dispatchEvent(new Event('input')); slider.focus(); beside.click();"
        "document.getElementById('settings').open = true; scrollTo(0, 700)"
    )
    write_pictures(path, 4, ["a fox"], small)
    write(path / "summary.json", json.dumps(folder.read_live() | {"status": "finished"}))
    folder.report.write(page(folder).encode())
    browser.execute_script("due()")
    until(lambda: texts(browser, ".state") == ["It is finished."])
    until(lambda: browser.execute_script("return document.readyState") == "complete")
    assert texts(browser, "#step") == ["Step 1"]
    assert browser.execute_script("return [scrollY, steps.length, beside.checked, live]") == [700, 5, False, None]
    assert texts(browser, "#settings pre")
    browser.switch_to.active_element.send_keys(Keys.RIGHT)
    assert texts(browser, "#step") == ["Step 2"]


def test_a_killed_runs_page_stops_saying_that_it_runs(tmp_path, browser, undrawn):
    folder = write_run(tmp_path / "run", 3, 1, summary=RUNNING)
    browser.get(write(tmp_path / "fresh.html", page(folder)).as_uri())
    assert texts(browser, ".state") == ["It is running."] and "page reloads itself" in texts(browser, "#written")[0]
    browser.get(f"file://{Run(tmp_path / 'run').report(tmp_path / 'copy.html')}")
    assert texts(browser, ".state") == ["It is running."] and "This is a copy" in texts(browser, "#written")[0]
    with mock.patch("time.time", return_value=time.time() - 86_400):
        html = page(folder, is_alive=True)
    browser.get(write(tmp_path / "stale.html", html).as_uri())
    assert texts(browser, ".state") == ["It may have been killed."] and "no longer" in texts(browser, "#written")[0]
