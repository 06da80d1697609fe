"""What each of three sharded ranks reads, and the checkpoints that they write a tensor at a time."""

import errno
import threading
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from orchestrator import Run, RunError
from orchestrator.models.io import tensor_files
from orchestrator.storage.backend import Disk
from orchestrator.training.distributed import gathering
from testing.groups import group
from testing.helpers import assert_within_rounding
from testing.in_process import train_here
from testing.pipelines import job_of

SETTINGS = ("train.shard=true", "model.method=full", "train.epsilon=1e-6", "train.ema_decay=0.9")
SETTINGS += ("train.batch_size=6",)


def train(world, job, free_memory=1 << 40, fills_up=False):
    """Returns the share of each file of tensors that this rank read, beyond its header."""
    read, shares, pieces, lock = Disk.read, Counter(), tensor_files.pieces, threading.Lock()

    def counted(self, path, offset, length):
        data = read(self, path, offset, length)
        if path.endswith(".safetensors") and offset > 8:
            header = int.from_bytes(read(self, path, 0, 8), "little")
            with lock:  # several threads read
                shares[Path(path).stem] += len(data) / (Path(path).stat().st_size - 8 - header)
        return data

    def until_full(*given):
        for number, piece in enumerate(pieces(*given)):
            if fills_up and number == 5:
                raise OSError(errno.ENOSPC, "No space left on device")
            yield piece

    with (
        mock.patch.object(Disk, "read", counted),
        mock.patch.object(tensor_files, "pieces", until_full),
        mock.patch.object(gathering, "free_bytes", lambda: free_memory),
    ):
        train_here(job, world=world)
    return shares


def test_each_rank_reads_its_share_and_any_number_carries_on(on_two_ranks, ddpm, photos, tmp_path):
    job = job_of(ddpm, photos, tmp_path / "run", *SETTINGS, "train.snapshot_every=1", "train.checkpoint_every=1")
    with group(tmp_path / "store", 3) as on_three_ranks:
        first = on_three_ranks(train, job.replace({"train.steps": 2}), 0)  # with no room for copies
        train_here(job.replace({"train.steps": 3}))
        on_two_ranks(job.replace({"train.steps": 4}))
        failed = on_three_ranks(train, job.replace({"train.steps": 7}), 0, True)
        assert all(isinstance(one, RunError) and "No space left" in str(one) for one in failed), failed
        assert Run(job.output).saved_steps[-1] == 4
        last = on_three_ranks(train, job.replace({"train.steps": 6}))
    assert [set(one) for one in first] == [{"diffusion_pytorch_model"}] * 3
    for file in ("diffusion_pytorch_model", "weights", "average", "optimizer"):
        assert [one[file] for one in last] == pytest.approx([1 / 3] * 3, abs=0.1)
        assert sum(one[file] for one in last) == pytest.approx(1, abs=0.01)

    run, plain = Run(job.output), train_here(job.replace({"output": str(tmp_path / "plain"), "train.shard": False}))
    assert_within_rounding(run, plain)
    average = load_file(tmp_path / "run/snapshots/step-00000006/average.safetensors")
    for folder in (tmp_path / "run/model", run.export(tmp_path / "export")):
        exported = load_file(folder / "unet/diffusion_pytorch_model.safetensors")
        torch.testing.assert_close({f"unet.{name}": one for name, one in exported.items()}, average, rtol=0, atol=0)
    ours, theirs = (dict(one.pipeline().unet.state_dict()) for one in (run, plain))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
