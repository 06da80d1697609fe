"""A sweep on Ray Tune, two trials at a time, that is killed and run again."""

import json
import re
import time

from orchestrator import Run, Sweep
from testing.helpers import assert_within_rounding, job_for, write
from testing.in_process import train_here

VARY = ("--vary", "train.learning_rate=1e-3,1e-2", "--vary", "model.lora.rank=2,4", "--at-once", 2)
SHORT = ("train.steps=8", "validation.holdout=3", "data.flip=true", "tracking.to=[]")


def test_four_trials_encode_once_equal_their_jobs_alone_and_none_is_repeated_after_a_kill(trial, cluster, sd, photos):
    cluster.head(), cluster.add(2)
    job = job_for(sd, photos, output := trial.folder / "runs/fox", *SHORT)
    file = write(trial.folder / "fox.yaml", job.model_dump_json())
    command = cluster.command("sweep", file, *VARY)

    def statuses():
        return [one.status for one in Sweep(output).trials] if (output / "sweep.json").exists() else []

    command.until(lambda: statuses().count("finished") == 2)
    command.process.kill()
    command.process.wait()
    killed_at, finished = time.time(), [one.run for one in Sweep(output).trials if one.status == "finished"]
    assert len(finished) == 2
    again = cluster.command("sweep", file, *VARY)
    assert again.process.wait(600) == 0, again.output
    assert "Traceback" not in command.output + again.output

    assert "4 trials, 2 of them to run" in again.output and again.output.count("has started") == 2
    assert all(line["time"] < killed_at for run in finished for line in Run(run).metrics[1:])
    record = json.loads((output / "sweep.json").read_text())
    runs = [Run(one["run"]) for one in record["trials"]]
    for number, (one, run) in enumerate(zip(record["trials"], runs, strict=True)):
        elsewhere = (f"output={trial.folder}/alone/{number}/run", *one["overrides"])
        assert_within_rounding(run, alone := train_here(job.from_dict(job.to_dict(), elsewhere)))
        assert one["validation_loss"] == run.metrics[-1]["validation_loss"]
    assert record["best"] == min(record["trials"], key=lambda one: one["validation_loss"])["run"]
    filled = [int(one) for one in re.findall(r"Encoded (\d+) images? .* and skipped", command.output + again.output)]
    assert filled == [alone.summary["images_encoded"], 0][: len(filled)] and filled[0] >= 23
    assert [(run.summary["images_encoded"], run.summary["captions_encoded"]) for run in runs] == [(0, 0)] * 4
    assert "trial-4" in (output / "compare.html").read_text()
