"""Data, models and run folders on a real S3 server, without Ray."""

import errno
import gzip
import random
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest

from orchestrator import JobError
from orchestrator.errors import Outage
from orchestrator.events import StepFinished
from orchestrator.storage import Location
from orchestrator.storage.backend import Disk, Transient
from orchestrator.storage.object_store import ObjectStore
from orchestrator.text import redact
from testing import datasets_on_disk
from testing.helpers import assert_within_rounding, captions, epoch_of, job_for, picture, write
from testing.in_process import Listener, train_here
from testing.s3 import SECRET

ITEMS = datasets_on_disk.photographs(12, [(96, 64), (64, 64)])


@pytest.mark.parametrize("name", datasets_on_disk.WRITERS)
def test_every_format_reads_alike_from_s3(s3, tmp_path, name):
    path = datasets_on_disk.WRITERS[name](tmp_path / name, ITEMS, 4)
    remote = s3.upload(tmp_path / name, f"alike/{name}") + (f"/{path.name}" if path.is_file() else "/")
    assert epoch_of(remote) == epoch_of(str(path))


def test_odd_keys_and_paged_listings(s3, tmp_path):
    names = ["a b+c.png", "100%25 #1?.png", "猫/[x].png", "zz.png"]
    for name in names:
        write(tmp_path / name, picture(0))
        write((tmp_path / name).with_suffix(".txt"), name)
    for number in range(1000):  # a page of a listing has 1,000 keys
        s3.client.put_object(Bucket="bucket", Key=f"odd/m{number}.json", Body=b"")
    assert captions(s3.upload(tmp_path, "odd")) == {name: name for name in names}


@pytest.mark.parametrize("name", ["parquet", "tars", "compressed_tars"])
def test_shards_are_read_about_once_an_epoch_over_many_windows(s3, tmp_path, name):
    path = datasets_on_disk.WRITERS[name](tmp_path / name, datasets_on_disk.photographs(96, [(800, 600)]), 8)
    stored, remote = sum(file.stat().st_size for file in path.iterdir()), s3.upload(path, f"once/{name}")
    s3.control()
    assert len(set(epoch_of(remote, f"data.window_mb={stored / 2**20 / 5.5}"))) == 96
    assert 0.9 < s3.control()["bytes"] / stored <= 1.2


def test_a_whole_run_lives_in_the_bucket_and_holds_no_credential(s3, sd, photos, tmp_path):
    overrides = (
        "validation.holdout=2",
        "validation.prompts=a",
        "validation.inference_steps=1",
        "train.checkpoint_every=1",
    )
    reference = train_here(job_for(sd, photos, tmp_path / "local", *overrides))
    job = job_for(s3.upload(sd, "model"), s3.upload(photos, "photos"), "s3://bucket/runs/fox", *overrides)
    assert train_here(job, Listener(stop_after=1)).summary["status"] == "interrupted"
    run = train_here(job)
    assert_within_rounding(run, reference)
    assert run.pipeline().get_list_adapters()

    files = {
        entry.path: (Location.parse("s3://bucket/runs") / entry.path).read()
        for entry in Location.parse("s3://bucket/runs").walk()
    }
    assert len({name.split("/")[2] for name in files if "/checkpoints/" in name}) == 3
    assert "fox/samples/before-after.png" in files and any(
        name.startswith(".orchestrator-cache/index") for name in files
    )
    assert not [
        name
        for name, data in files.items()
        if SECRET.encode() in (gzip.decompress(data) if name.endswith(".gz") else data)
    ]


class Saboteur(Listener):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def emit(self, event):
        super().emit(event)
        if isinstance(event, StepFinished) and event.progress.step == 2:
            self.action()


@pytest.fixture(scope="module")
def reference(ddpm, photos, tmp_path_factory):
    return train_here(job_for(ddpm, photos, tmp_path_factory.mktemp("local") / "run", "train.steps=10"))


@pytest.mark.parametrize("status", [503, 403])
def test_an_outage_stops_the_run_with_a_checkpoint_and_skips_nothing(s3, ddpm, photos, reference, tmp_path, status):
    job = job_for(ddpm, s3.upload(photos, "photos"), tmp_path / "run", "train.steps=10", "data.outage_seconds=0.5")
    listener = Saboteur(lambda: s3.control(status=status))
    with pytest.raises(Outage, match="same command again"):
        train_here(job, listener)
    (checkpoint,) = (tmp_path / "run/checkpoints").iterdir()
    assert int(checkpoint.name[5:]) == listener.steps[-1]
    s3.control()
    run = train_here(job)
    assert run.skipped == []
    assert_within_rounding(run, reference)


def test_a_short_outage_is_waited_out(s3, ddpm, photos, reference, tmp_path):
    def away_for_a_second():
        s3.control(status=500)
        threading.Timer(1, s3.control).start()

    job = job_for(ddpm, s3.upload(photos, "photos"), tmp_path / "run", "train.steps=10")
    run = train_here(job, Saboteur(away_for_a_second))
    assert (run.summary["status"], run.skipped) == ("finished", [])
    assert_within_rounding(run, reference)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("s3://bucket/nothing", "does not exist"),
        ("s3://no-such-bucket/x", "does not exist"),
        ("s3://key:SECRET@bucket/x", "through the environment"),
        ("s3://bucket/x?secret_key=SECRET", "not an option"),
    ],
)
def test_wrong_addresses(s3, path, message):
    with pytest.raises(JobError, match=message) as error:
        captions(path)
    assert "SECRET" not in str(error.value)


def test_an_endpoint_in_the_address(s3, photos, monkeypatch):
    remote = s3.upload(photos, "photos")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert captions(f"{remote}?endpoint_override={s3.url}") == captions(photos)


def test_redaction_keeps_what_is_no_secret():
    assert (
        redact("see https://me:pw@host/a?X-Amz-Signature=abc&b=c now")
        == "see https://***@host/a?X-Amz-Signature=***&b=*** now"
    )
    for secret in ("http://h/a?SECRET", "http://h/a?f[k]=SECRET", "http://u:SE/CRET@h/a", "https://SECRET@h/a"):
        assert "CRET" not in redact(secret) and redact(f"at {secret}. Next").endswith(". Next")
    for harmless in (
        "hf://datasets/a/b@main/x",
        "s3://b/k?region=eu-west-1",
        "is it 1?x=2",
        "http://127.0.0.1:9000/a@b",
    ):
        assert redact(harmless) == harmless


def test_a_network_mount_is_retried_with_growing_pauses_and_other_errors_are_not(tmp_path):
    location, stale = Location.parse(tmp_path / "a"), OSError(errno.ESTALE, "stale")
    with mock.patch.object(Disk, "read", side_effect=[stale] * 9 + [b"back"]), mock.patch("time.sleep") as sleep:
        assert location.read() == b"back"
    pauses = [call.args[0] for call in sleep.call_args_list]
    for pause, usual in zip(pauses, (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5), strict=True):
        assert 0.5 * usual <= pause <= 1.5 * usual
    with mock.patch.object(Disk, "read", side_effect=stale), pytest.raises(Outage, match=r"for 0.05 s \(.*stale\)"):
        Location.parse(tmp_path / "a", 0.05).read()
    with pytest.raises(FileNotFoundError):
        location.read()


def test_a_refused_part_is_sent_again_alone(s3, tmp_path):
    data = random.Random(0).randbytes(17 << 20)
    file, remote = write(tmp_path / "large", data), Location.parse("s3://bucket/parts/large", retry_seconds=0)
    for send in (lambda: remote.upload(file), lambda: remote.write(data)):
        s3.control(part=2, refusals=1)
        send()
        assert s3.control()["parts"] == 2 and remote.read() == data
        remote.remove()


INTERRUPTED = """
import sys
from orchestrator.storage import Location

def pieces():
    yield memoryview(bytes(int(size)))
    raise KeyboardInterrupt

for size in sys.argv[1:]:
    try:
        Location.parse(f"s3://bucket/interrupted/{size}").write_pieces(pieces)
    except KeyboardInterrupt:
        print(size)
"""


def test_an_interrupted_upload_leaves_the_old_file_also_when_its_process_ends(s3):
    folder, sizes = Location.parse("s3://bucket/interrupted"), ["5", str(11 << 20)]
    for size in sizes:
        (folder / size).write(b"old")
    assert subprocess.check_output([sys.executable, "-c", INTERRUPTED, *sizes], text=True, timeout=60).split() == sizes
    assert [(folder / size).read(0, 9) for size in sizes] == [b"old", b"old"]


def test_an_upload_waits_for_the_network_before_it_reads_on(s3, tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.storage.location._BLOCK_BYTES", 1)
    with mock.patch.object(ObjectStore, "create") as create:
        Location.parse("s3://bucket/flushed").upload(write(tmp_path / "file", bytes(20)))
    calls = [name for name, *_ in create.return_value.__enter__.return_value.method_calls]
    assert calls == ["write"] * 16 + ["flush"] + ["write"] * 4


def test_reading_an_immutable_file_again_is_one_request(s3):
    (file := Location.parse("s3://bucket/immutable/file", retry_seconds=0)).write(b"0123456789")
    assert file.read_immutable(8, 5) == b"89"
    s3.control()
    assert file.read_immutable(2, 3) == b"234" and s3.control(status=503)["requests"] == 1
    with pytest.raises(Outage):
        file.read_immutable(2, 3)
    s3.control()
    file.remove()
    with pytest.raises(FileNotFoundError):
        file.read_immutable(2, 3)


def test_gcs_has_longer_for_a_part_than_for_other_requests():
    store = ObjectStore("gs", "bucket", {"anonymous": "true", "endpoint_override": "127.0.0.1:9"})
    limits = [files.__reduce__()[1][0]["retry_time_limit"].seconds for files in (store._files, store._retrying_files)]
    assert limits == [5, 60]


def test_patience_counts_from_the_first_failure(s3, monkeypatch):
    real, attempts, elapsed, clock = ObjectStore.create, [], [0], time.monotonic

    def fails_after_an_hour(*arguments):
        attempts.append(arguments)
        if len(attempts) == 1:
            elapsed[0] = 3600
            raise Transient("Slow down")
        return real(*arguments)

    monkeypatch.setattr(ObjectStore, "create", fails_after_an_hour)
    monkeypatch.setattr(time, "monotonic", lambda: clock() + elapsed[0])
    (remote := Location.parse("s3://bucket/parts/slow")).write(b"whole")
    assert remote.read() == b"whole" and len(attempts) == 2
