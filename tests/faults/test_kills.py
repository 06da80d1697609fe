"""Processes, nodes and storage die under a run, and it ends as an undisturbed one does."""

import time

from testing import clusters
from testing.helpers import column, encoded, picture, write, write_folder
from tests.faults.conftest import LEAD, Trial

DECODER, WORKER = "MapBatches(Decode)", "RayTrainWorker"


def test_a_decode_actor_then_s3_for_20_seconds_then_the_only_cpu_node(trial, cluster, s3, keys, photos):
    cluster.head(), cluster.add(1), cluster.add(1)
    places = (f"data.path={s3.upload(photos, 'photos')}", "output=s3://bucket/runs/actors")
    command = cluster.command("train", trial.file, *places, **keys)
    trial.goes_on(command)

    _, node = cluster.hosting(DECODER)
    assert not node.titled(WORKER)
    node.titled(DECODER)[0].kill()
    trial.goes_on(command, LEAD)

    s3.control(status=503)
    time.sleep(17)
    stalled = len(trial.steps)
    time.sleep(3)
    assert len(trial.steps) == stalled
    s3.control()
    trial.goes_on(command)

    node.kill()
    command.says("An actor's node is gone. Going on with 1 CPU actor")
    trial.goes_on(command, LEAD)
    trial.stop(command)
    run = trial.check("s3://bucket/runs/actors")
    assert (run.summary["restarts"], run.skipped, len(trial.steps)) == (0, [], run.summary["steps"])
    seconds = run.summary["seconds"]
    assert seconds["data_wait"] + seconds["checkpoint"] >= 2, seconds  # the stall, less the step that it began in


def test_each_rank_then_the_driver_in_a_checkpoint_then_rank_0s_node(trial, cluster, s3, keys):
    cluster.head(), cluster.add(1), cluster.add(1)
    arguments = ("train", trial.file, "resources.workers=[1,2]", "output=s3://bucket/runs/workers")
    command = cluster.command(*arguments, **keys)
    trial.goes_on(command, 3, workers=2)
    decoders = [one for node in cluster.nodes.values() for one in node.titled(DECODER)]
    assert 3 <= trial.loses_no_step(command, trial.worker(0).kill) < 20  # before the first checkpoint
    assert "A worker failed: its process died. Restart 1 of 3." in command.output
    second = cluster.command(*arguments, **keys)
    assert second.process.wait(180) == 2 and "is writing to s3://bucket/runs/workers" in second.output
    trial.goes_on(command, 3, workers=2)
    trial.loses_no_step(command, trial.worker(1).kill)
    trial.goes_on(command, 22, workers=2)
    assert decoders and all(one.is_running() for one in decoders)

    write(trial.folder / "stall-checkpoint", "")
    command.until((trial.folder / "stalled").exists)
    command.process.kill()
    command.process.wait()
    cluster.programs[0].until(lambda: not cluster.hosting(WORKER))
    (trial.folder / "stall-checkpoint").unlink()
    torn = (trial.folder / "stalled").read_text()
    stored = s3.client.list_objects_v2(Bucket="bucket", Prefix=f"runs/workers/checkpoints/{torn}/")["Contents"]
    assert [one["Key"].rpartition("/")[2] for one in stored if one["Size"]] == ["weights.safetensors"]

    write(trial.folder / "steps", "")
    command = cluster.command(*arguments, "resources.max_failures=0", **keys)
    resumed_at = int(torn.removeprefix("step-")) - 20
    command.says(f"carrying on from step {resumed_at}.")
    trial.goes_on(command, 3, workers=2)
    (node,) = [node for node in cluster.nodes.values() if trial.worker(0) in node.titled(WORKER)]
    trial.loses_no_step(command, node.kill)
    assert "A worker's node is gone" in command.output
    trial.stop(command)
    run = trial.check("s3://bucket/runs/workers", resumed_at=resumed_at)
    assert run.summary["restarts"] == 4 and column(run, "workers")[-1] == 1


def test_files_that_crash_the_decoder_are_skipped_and_a_starved_run_stops_with_every_step(ddpm, tmp_path):
    whole = encoded(picture(0, (256, 256)), "JPEG")
    data = write_folder(tmp_path / "data", 12)
    write(data / "header.jpg", whole + b"CRASH THE INDEX")
    write(data / "pixels.jpg", whole + b"CRASH THE DECODER")
    trial = Trial(tmp_path, ddpm, data)
    with clusters.cluster(**trial.environment) as cluster:
        cluster.head(), cluster.add(2)
        command = cluster.command("train", trial.file, f"output={tmp_path / 'run'}", "resources.workers=2")
        trial.goes_on(command, 30)
        write(tmp_path / "hung-decoder", "")
        command.until(lambda: time.time() - (tmp_path / "steps").stat().st_mtime > 4)
        trial.stop(command)

    write(data / "header.jpg", "not an image")  # the reference skips them for ordinary reasons
    write(data / "pixels.jpg", whole[:1500])
    run = trial.check(tmp_path / "run")
    reasons = {line["id"]: line["reason"] for line in run.skipped}
    assert reasons == dict.fromkeys(("header.jpg", "pixels.jpg"), "it crashes the image decoder")
    assert run.summary["steps"] == len(trial.steps)
