"""The stream in users' own loops: in this process, in a Ray Train function, and under torchrun."""

import json
import random
import shutil
import subprocess
import sys
import time

import pytest
import ray
import torch

from orchestrator import JobError, Stream, Unusable
from orchestrator.cluster.connection import embedded
from orchestrator.models.family import Family
from testing.helpers import counting, write

SCRIPT = """
import json, sys, torch, torch.distributed as dist, orchestrator

def train(folder):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    # With `list` to collate, no actor imports torch.
    stream, seen = orchestrator.Stream(range(10), lambda number: number * 10, list, batch_size=2, epochs=3), []
    for batch in stream:
        (model(torch.tensor(batch)[:, None].float()).sum() * stream.weight).backward()
        seen.append((batch, stream.weight, stream.state_dict()))
    short = orchestrator.Stream(range(2), collate=list, batch_size=2, shuffle=False)
    assert [(one, short.weight) for one in short] == [([0, 1], 1 - dist.get_rank())]
    json.dump(seen, open(f"{folder}/{dist.get_rank()}.json", "w"))

def encode(folder, model, data):
    stream = orchestrator.Stream.latents(model, data, resolution=16, batch_size=4, cache=f"{folder}/cache")
    seen = [(batch, stream.weight, stream.state_dict()) for batch in stream]
    torch.save(seen, f"{folder}/{dist.get_rank()}.pt")

if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(sys.argv[1])
    encode(*sys.argv[1:])
"""
INTERRUPTED = """
import os, signal, time, orchestrator, ray
from orchestrator.stream.iterator import BlockReader

def end_slowly(self, begun, fetch=BlockReader._fetch):
    try:
        return fetch(self, begun)
    finally:
        time.sleep(1)
        if ray.is_initialized():
            print("ended", flush=True)

def decode(record, driver=os.getpid()):
    os.kill(driver, signal.SIGUSR1)
    time.sleep(999)

BlockReader._fetch = end_slowly
signal.signal(signal.SIGUSR1, signal.default_int_handler)
try:
    list(orchestrator.Stream(range(1), decode, list, cpus_per_worker=1))
except KeyboardInterrupt:
    print("interrupted", flush=True)
"""


def assert_two_ranks_shared_the_batches(folder):
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1))
    assert [weight for _, weight, _ in first + second] == [1] * 15 + [0]
    assert [state for *_, state in first] == [state for *_, state in second]
    batches = [batch for step in zip(first, second, strict=True) for batch, weight, _ in step if weight]
    for epoch in range(3):
        assert sorted(one for batch in batches[5 * epoch : 5 * epoch + 5] for one in batch) == list(range(0, 100, 10))
    return batches, first[2][2]


def test_an_interrupt_while_waiting_for_data_leaves_no_thread_that_would_start_ray_again(tmp_path):
    script = write(tmp_path / "train.py", INTERRUPTED)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    own = [line for line in result.stdout.splitlines() if line in ("ended", "interrupted")]
    assert (result.returncode, own) == (0, ["ended", "interrupted"]), result.stdout + result.stderr


@pytest.fixture(scope="class")
def four_cpus():
    with embedded(num_cpus=4, num_gpus=0):
        yield


@pytest.mark.usefixtures("four_cpus")
class TestOnOneRay:
    def test_under_torchrun_the_ranks_share_one_private_ray(self, tmp_path, monkeypatch, sd, photos):
        """They are not told of this process's, on which their stream is then carried on."""
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        result = subprocess.run(
            [*launcher, write(tmp_path / "train.py", SCRIPT), tmp_path, sd, photos], capture_output=True, timeout=300
        )
        assert result.returncode == 0, result.stderr.decode()
        assert_two_ranks_shared_the_batches(tmp_path)

        first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
        batches = [batch for step in zip(first, second, strict=True) for batch, weight, _ in step if weight]
        assert len({name for batch in batches for name in batch["id"]}) == 23
        stream = Stream.latents(sd, photos, resolution=16, batch_size=4, cache=tmp_path / "cache")
        stream.load_state_dict(first[0][2])
        for batch, theirs in zip(stream, batches[2:], strict=True):
            assert torch.equal(batch["latents"], theirs["latents"]) and torch.equal(batch["text"], theirs["text"])
        assert stream.encoded == {"images": 0, "captions": 0}

    def test_two_ranks_of_ray_train_are_carried_on_by_one_process(self, tmp_path):
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        def train():
            exec(SCRIPT, names := {"__name__": "theirs"})
            names["train"](str(tmp_path))

        config = RunConfig(storage_path=str(tmp_path / "ray"))
        TorchTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=config).fit()
        batches, state = assert_two_ranks_shared_the_batches(tmp_path)
        stream = Stream(range(10), lambda number: number * 10, list, batch_size=2, epochs=3, cpus_per_worker=1)
        stream.load_state_dict(state)
        assert list(stream) == batches[6:]

    def test_pairs_keep_their_randomness_skip_what_is_unusable_and_give_the_cpus_back(self):
        class Pairs(torch.utils.data.Dataset):
            def __len__(self):
                return 9

            def __getitem__(self, number):
                if number == 4:
                    raise Unusable("a lost frame")
                return {"template": torch.full((2,), number), "search": torch.rand(2) + random.random()}

        stream = Stream(Pairs(), batch_size=2, steps=12, cpus_per_worker=2)
        head = [next(stream) for _ in range(3)]
        state, tail = stream.state_dict(), list(stream)
        assert stream.skipped == {"4": "a lost frame"} and stream.step == 12
        assert len({float(one) for batch in head + tail for one in batch["search"][:, 0]}) > 16
        stream.load_state_dict(state)
        assert [batch["search"].tolist() for batch in stream] == [batch["search"].tolist() for batch in tail]
        deadline = time.monotonic() + 60
        while ray.available_resources().get("CPU") != 4:
            assert time.monotonic() < deadline
            time.sleep(0.2)

    def test_images_come_bucketed_with_their_captions_and_a_fault_names_its_record(self, photos, tmp_path):
        def caption(text, id):
            return text.upper() if id != "000.png" else {}["missing"]

        options = {"batch_size": 4, "resolution": 32, "stages": [{"caption": caption}], "cpus_per_worker": 1}
        seen = []
        with (
            Stream.images(photos, seed=3, **options) as stream,
            pytest.raises(JobError, match=r"KeyError.* on 000.png"),
        ):
            seen.extend(stream)
        assert len({batch["image"].shape[2:] for batch in seen}) > 1 and seen[0]["image"].dtype == torch.uint8
        pairs = [pair for batch in seen for pair in zip(batch["id"], batch["caption"], strict=True)]
        assert all(text == f"PICTURE {int(name[:3])}" for name, text in pairs)
        assert json.loads(json.dumps(stream.state_dict()))["cursor"][0] == len(seen)
        moved = shutil.copytree(photos, tmp_path / "moved")
        with pytest.raises(JobError, match="another stream: path was"):
            Stream.images(moved, seed=3, **options).load_state_dict(stream.state_dict())

    def test_an_encoder_pool_encodes_for_the_loop_and_writes_its_entries(self, sd, photos, tmp_path):
        options = {"resolution": 16, "batch_size": 4, "cache": tmp_path / "cache", "cpus_per_worker": 1}
        with counting(Family, "load_encoder") as loads:
            pooled = list(cold := Stream.latents(sd, photos, encoders={"actors": 1, "gpus": 0}, **options))
            again = list(warm := Stream.latents(sd, photos, **options))
        assert (cold.encoded, warm.encoded) == ({"images": 23, "captions": 23}, {"images": 0, "captions": 0})
        assert not loads.called
        assert all(torch.equal(one["latents"], other["latents"]) for one, other in zip(pooled, again, strict=True))
