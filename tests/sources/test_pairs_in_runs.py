"""What only a shard's index shows of references and masks reaches the summary, with its count."""

from orchestrator.sources import pairs
from testing.helpers import job_for, report, write
from testing.in_process import train_here
from tests.sources.containers import tar_of
from tests.sources.edits import png


def test_missing_and_unmatched_masks_are_counted_once_however_often_they_are_met(ddpm, tmp_path):
    for tar in "01":
        names = ("a.png", "a.mask.png", "b.png", "c.png", "gone.mask.png")
        write(tmp_path / f"data/{tar}.tar", tar_of(*((name, png(16, 16)) for name in names)))
    settings = ("data.mask=mask", "data.missing_masks=white", "data.repeats=2", "data.window_samples=1")
    job = job_for(ddpm, tmp_path / "data", tmp_path / "run", *settings).replace(
        {"train.steps": None, "train.epochs": 2}
    )
    said = " ".join(train_here(job).summary["warnings"])
    assert "Found 4 samples without a mask" in said and "Left out 2 files of references or masks" in said
    assert "such as gone.mask.png in" in said and f"{pairs.WITHOUT_MASK}, such as" in said
    assert f"\n{pairs.UNMATCHED.capitalize()}: 2 (gone.mask.png in" in report(tmp_path / "data", *settings)
