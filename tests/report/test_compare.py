"""`compare`, of runs and of a sweep."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from selenium.webdriver import Keys

import orchestrator
from orchestrator import JobError
from testing.helpers import command_here, write
from testing.reports import LAPTOP, MARKUP, PHONE, assert_sound, texts, write_run, write_sweep


def test_pictures_stand_side_by_side_only_where_their_settings_are_equal(tmp_path, browser, small):
    write_run(tmp_path / "a/run", 6, 2, [MARKUP, "a fox"], small)
    prompts = [{"prompt": "a fox", "seed": 9}, {"prompt": MARKUP, "seed": 0}]
    write_run(tmp_path / "<b>/run", 3, 3, prompts, small, settings={"validation.prompts": [MARKUP]})
    comparison = orchestrator.compare(tmp_path / "a/run", SimpleNamespace(path=str(tmp_path / "<b>/run")))
    browser.get(Path(comparison.report(tmp_path)).as_uri())
    for width in (PHONE, LAPTOP):
        assert_sound(browser, width)
    assert texts(browser, ".prompt") == [MARKUP, "a fox", "a fox"] and texts(browser, "#uneven")
    assert str([MARKUP]) in texts(browser, "td") and "validation.prompts" in texts(browser, "th")
    assert texts(browser, "article > p") == ["Not drawn by <b>/run.", "Not drawn by a/run."]
    assert texts(browser, "article:first-child small") == ["Step 6", "Step 3"]
    browser.find_element("id", "slider").send_keys(Keys.HOME, Keys.RIGHT)
    assert texts(browser, "article:first-child small") == ["Step 2", "Step 0"]
    assert texts(browser, "article:first-child .earlier small") == ["Step 0"]


def test_a_sweep_shows_every_trial_best_first_and_picks_one_out(tmp_path, browser, small, capsys):
    statuses = [*["finished"] * 8, "stopped_early", "failed", "pending"]
    trials = write_sweep(tmp_path, statuses, best=3, warnings=["Two trials tie."])
    for number, trial in enumerate(trials[:9]):
        level, settings = 5 if number == 8 else 1 + abs(number - 3.2) / 100, {"train.learning_rate": (number + 1) / 1e4}
        write_run(tmp_path / trial.name, 4, 2, ["a fox"], small, level=level, settings=settings)
    write(tmp_path / "trial-009/.orchestrator-run", "{}")  # it failed before it wrote its settings

    assert command_here("compare", tmp_path, "--json") == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["report"] == str(tmp_path / "compare.html") and "Two trials tie." in printed["warnings"][0]
    assert [row["status"] for row in printed["runs"]] == statuses
    assert [row["run"] for row in printed["runs"] if row["best"]] == ["trial-003"]
    assert [row["overrides"] for row in printed["runs"]] == [trial.overrides for trial in trials]

    browser.get((tmp_path / "compare.html").as_uri())
    for width in (PHONE, LAPTOP):
        assert_sound(browser, width)
    assert texts(browser, "#best") == ["The best is trial-003, with train.learning_rate=0.0004."]
    assert texts(browser, "td:first-child")[:3] == ["trial-003 (best)", "trial-004", "trial-002"]
    assert texts(browser, "tr:last-child td")[2] == "0.0011" and not texts(browser, "#uneven")
    assert texts(browser, "#curves figcaption")[0] == "Held-out loss (above the chart: trial-008)"
    assert f"Warning in trial-009: It failed: {MARKUP}" in texts(browser, "#warnings p")
    browser.find_element("css selector", "#legend [value='7']").click()
    chosen = browser.execute_script("return [...document.querySelectorAll('.chosen')].map(one => one.localName)")
    assert chosen == ["tr", "g", "g", "g", "g", "figure"] and texts(browser, ".chosen td")[0] == "trial-007"


def test_the_command_writes_here_and_overwrites_only_a_comparison(tmp_path, monkeypatch, capsys, undrawn):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "a", 2, 1)
    write_run(tmp_path / "b", 2, 1, settings={"train.seed": 3})
    for _ in range(2):
        assert command_here("compare", "a", "b") == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split()[:2] == ["run", "train.seed"] and lines[-1] == str(tmp_path / "compare.html")

    for file in (write(tmp_path / "compare.html", "mine"), write(tmp_path / "a/report.html", ": run report</title>")):
        content = file.read_text()
        with pytest.raises(JobError, match="is no comparison"):
            orchestrator.compare("a", "b").report(None if content == "mine" else file)
        assert file.read_text() == content
    with pytest.raises(JobError, match="not a run folder, nor a sweep's"):
        orchestrator.compare("a", "c")
    with pytest.raises(JobError, match="Cannot compare a list"):
        orchestrator.compare(["a", "b"])
