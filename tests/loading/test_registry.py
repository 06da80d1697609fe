"""A further field, encoder, objective or method needs only its class and its line. `extended.py` has one of each."""

import subprocess
import sys

import pytest
import torch
from PIL import ImageOps
from safetensors.torch import load_file

from testing.helpers import ROOT, picture, write


@pytest.fixture(scope="module")
def folder(least_sd, tmp_path_factory):
    """With a cold and a warm run. Each mask is the negative of its image, which is wide and so gets cropped."""
    folder = tmp_path_factory.mktemp("extended")
    for number in range(2):
        write(folder / f"data/{number}.png", picture(number, (64, 32)))
        write(folder / f"data/{number}.txt", "a")
        write(folder / f"masks/{number}.png", ImageOps.invert(picture(number, (64, 32))))
    subprocess.run([sys.executable, "-m", "tests.loading.extended", least_sd, folder], check=True, cwd=ROOT)
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    return torch.load(folder / "seen.pt")


@pytest.mark.parametrize("run", ["cold", "warm"])
def test_a_paired_field_reaches_the_family_cropped_and_flipped_as_the_image_is(seen, run):
    masks, reds = seen[run]["loss_mask"], seen[run]["red"]
    assert masks.shape == (24, 3, 16, 16) and seen[run]["weights"].all()
    torch.testing.assert_close(1 - masks[:, 0], (reds + 1) / 2, atol=2 / 255, rtol=0)
    assert len(masks.unique(dim=0)) > 4  # two images, so several crops and flips
    assert any(torch.equal(one, other.flip(-1)) for one in masks for other in masks)


def test_an_encoder_with_a_module_of_its_own_is_cached(seen, folder):
    cold, warm = seen["cold"], seen["warm"]
    assert cold["encodings"] > 0 and (warm["encodings"], warm["images"]) == (0, 0)
    assert torch.equal(warm["red"], cold["red"]) and list(folder.glob(".orchestrator-cache/colour/*/*.segment"))


def test_an_objective_gives_every_loss(seen):
    assert seen["cold"]["losses"] == 12 and min(seen["cold"]["grad_norm"]) > 0
    assert seen["warm"]["grad_norm"] == pytest.approx(seen["cold"]["grad_norm"], rel=1e-3)


def test_a_method_chooses_what_trains_and_how_it_is_exported(folder, least_sd):
    base = load_file(least_sd / "unet/diffusion_pytorch_model.safetensors")
    trained = load_file(folder / "cold/model/biases.safetensors")
    assert set(trained) == {f"unet.{name}" for name in base if name.endswith(".bias")}
    assert not torch.equal(trained["unet.conv_out.bias"], base["conv_out.bias"])
