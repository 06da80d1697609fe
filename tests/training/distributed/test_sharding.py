"""FSDP2 on two ranks, against plain training."""

import pytest
from PIL import Image

from orchestrator import Run
from orchestrator.errors import Stopped
from testing.helpers import assert_within_rounding, difference, write, write_folder
from testing.in_process import train_here
from testing.pipelines import FAMILIES, job_of

# Three micro-batches a step and one held out, so that the second rank runs fillers in training and in validation.
UNEVEN = ("train.batch_size=6", "train.steps=3", "validation.holdout=1", "train.shard=true", "train.epsilon=1e-6")


@pytest.mark.parametrize("name", FAMILIES)
def test_two_ranks_hold_half_each_and_train_as_one_does(on_two_ranks, tiny, photos, tmp_path, name):
    job = job_of(tiny(name), photos, tmp_path / "sharded", *UNEVEN, "model.method=full")
    assert [one.fraction for one in on_two_ranks(job)] == pytest.approx([0.5, 0.5], abs=0.05)
    assert_within_rounding(Run(job.output), train_here(job.replace({"output": str(tmp_path / "plain")})))
    assert (tmp_path / "sharded/model/model_index.json").exists()


def test_a_sharded_lora_with_an_average_and_a_grid_carries_on_with_any_number_of_ranks(on_two_ranks, sd, tmp_path):
    data = write_folder(tmp_path / "data", 9)
    write(data / "cut.png", (data / "000.png").read_bytes()[:200])
    more = ("model.lora.rank=3", "train.ema_decay=0.9", "train.gradient_checkpointing=true", "validation.every=2")
    job = job_of(
        sd, data, tmp_path / "run", *UNEVEN, *more, "validation.prompts=[a, b, c]", "validation.inference_steps=2"
    )
    on_two_ranks(job.replace({"train.steps": 2}))
    train_here(job.replace({"train.steps": 4}))
    with pytest.raises(Stopped):  # one rank alone gets no more data, in the middle of step 6
        on_two_ranks(job.replace({"train.steps": 8}), (6, 1))
    assert Run(job.output).saved_steps[-1] == 5
    on_two_ranks(job.replace({"train.steps": 8}))
    plain = train_here(job.replace({"train.steps": 8, "output": str(tmp_path / "plain")}))
    assert_within_rounding(Run(job.output), plain)
    assert difference(*(Image.open(tmp_path / one / "samples/step-00000008.png") for one in ("run", "plain"))) < 0.5
