"""The report's pictures and best step. tests/workflows/test_large_reports.py has them at full size."""

import base64
import io
import json
import re
import shlex

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver import Keys

from orchestrator.report import gallery, thumbnails
from orchestrator.report.page import page
from orchestrator.report.samples import Samples
from testing.helpers import counting, write
from testing.reports import LAPTOP, MARKUP, PHONE, set_width, texts, write_pictures, write_run

RUNNING = {"status": "running"}


def words(html):
    return " ".join(re.sub(r"<[^>]*>", "", html[html.index("<body") : html.index("<script")]).split())


def test_the_slider_obeys_keys_and_fingers_and_shows_each_steps_own_picture(tmp_path, browser, small, undrawn):
    prompts = [MARKUP, {"prompt": "a fox", "negative_prompt": MARKUP, "lora_strength": 0.5, "seed": 77}]
    folder = write_run(tmp_path / "run", 40, 10, prompts, small)
    set_width(browser, LAPTOP)
    browser.get(write(tmp_path / "page.html", page(folder)).as_uri())
    assert texts(browser, ".prompt, .negative") == [MARKUP, "a fox", f"Negative: {MARKUP}"]
    assert re.search("seed 77, 25 denoising steps, guidance.5, LoRA strength 0.5", texts(browser, ".subject")[1])

    def shown():
        (step,) = {int(one.split()[1]) for one in texts(browser, "#step, .steps small")}
        address = browser.find_element("css selector", ".steps > :not([hidden]) img").get_attribute("src")
        image = Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2])))
        assert image.tobytes() == Image.open(small(step, 0)).tobytes()
        return step

    assert shown() == 40 and texts(browser, ".first") == ["Step 0, the base"] * 2
    browser.find_element("id", "slider").send_keys(Keys.LEFT)
    assert shown() == 30
    browser.find_element("id", "to-best").click()
    browser.find_element("id", "beside").click()
    assert shown() == 20 and texts(browser, ".first") == []

    set_width(browser, PHONE)
    box = browser.execute_script("return document.getElementById('slider').getBoundingClientRect().toJSON()")
    for kind, share in (("touchStart", 0.5), ("touchMove", 0.4), ("touchMove", 0.25), ("touchEnd", None)):
        points = [{"x": box["x"] + share * box["width"], "y": box["y"] + box["height"] / 2}] if share else []
        browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    assert shown() == 10


def test_the_best_step_comes_with_commands_only_for_a_step_that_is_kept(tmp_path, undrawn):
    branch = {"run": "runs/fox", "step": 5, "changes": ["train.learning_rate=0.1"]}
    folder = write_run(path := tmp_path / "my run; ls", 40, 10, lowest=0.45, summary={"branch": branch})
    said = words(page(folder))
    assert "Lowest at step 20" in said and "Step 20 is not kept. train.snapshot_every=10" in said
    assert "--from" not in said and "Set validation.prompts" in said
    assert "Branched from runs/fox at step 5, with train.learning_rate=0.1." in said

    for step in (30, 40):
        write(path / f"checkpoints/step-{step:08d}/manifest.json", "{}")
    assert "The best that is kept is step 30" in words(page(folder))
    write(path / "snapshots/step-00000020/manifest.json", "{}")
    html = page(folder)
    commands = [shlex.split(one.replace("&#39;", "'")) for one in re.findall('"command">(.*)</pre>', html)]
    assert "Step 20 is kept" in html and commands == [
        ["orchestrator", "export", str(path), "--step", "20", "--to", "step-20"],
        ["orchestrator", "train", "JOB", "--from", f"{path}@20"],
    ]

    folder = write_run(tmp_path / "plain", 4, 10, settings={"validation.holdout": 0})
    folder.metrics.write(b"")
    assert "Set validation.holdout" in words(page(folder))


def test_damaged_pictures_and_indexes_cost_only_themselves(tmp_path, small, undrawn):
    folder = write_run(path := tmp_path / "run", 4, 1, ["a fox"], small)
    (path / "samples/step-00000001/000.png").unlink()
    (path / "samples/step-00000002/000.png").unlink()
    write(path / "samples/step-00000002/000.png", "damaged")
    write(path / "samples/step-00000003/pictures.json", "[")
    index = json.loads((file := path / "samples/step-00000004/pictures.json").read_text())
    index["pictures"][0]["file"] = f"../../../{'../' * len(path.parts)}{small(0, 0)}"
    write(file, json.dumps(index))
    html = page(folder)
    assert html.count("data:image/webp") == 2 and "Missing or damaged: 3 pictures" in html
    assert "1 step whose pictures.json is damaged" in html


@pytest.mark.parametrize(("prompts", "note"), [(1, "6 of the 13 steps"), (9, "first 2 of 9 prompts")])
def test_pictures_that_do_not_compress_stay_within_the_budget(tmp_path, monkeypatch, prompts, note):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)).save(tmp_path / "noise.png")
    folder = write_run(tmp_path / "run", 12, 1, list("abcdefghi"[:prompts]), lambda *_: tmp_path / "noise.png")
    monkeypatch.setattr(gallery, "_MOST_PICTURES", 8 if prompts == 1 else 10)
    made = gallery.gallery({0: Samples(folder, folder.read_job())}, wanted=[5, 7], budget=40_000)
    addresses = [one.address for row in made.rows for one in row.runs[0].values()]
    assert 10_000 < sum(len(base64.b64decode(one.partition(",")[2])) for one in addresses) <= 40_000
    assert {0, 5, 7, 12} <= set(made.steps) and note in " ".join(made.notes) and "made smaller" in made.notes[0]


def test_a_page_that_is_written_again_encodes_only_the_new_and_the_changed_pictures(tmp_path, small, undrawn):
    folder = write_run(path := tmp_path / "run", 2, 1, ["a", "b"], small, settings={"train.steps": 40}, summary=RUNNING)
    folder.report.write(page(folder).encode())
    for step in range(3, 9):
        write_pictures(path, step, ["a", "b"], small)
    (path / "samples/step-00000001/000.png").unlink()
    Image.new("RGB", (32, 32)).save(path / "samples/step-00000001/000.png")
    before, _, after = folder.report.read().rpartition(b"webp;base64,U")
    folder.report.write(before + b"webp;base64,V" + after)
    with counting(thumbnails, "_encoded") as encoded:
        assert "webp;base64,V" not in page(folder)
    assert encoded.call_count == 6 * 2 + 1 + 1
