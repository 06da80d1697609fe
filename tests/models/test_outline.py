"""A base that is read by rows, against the same base as diffusers loads it."""

import shutil
from functools import partial

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save, save_file

from orchestrator import JobError
from orchestrator.job import Model
from orchestrator.models import catalog, export, trainable
from orchestrator.models.io import adapters, saving, tensor_files
from orchestrator.models.outline import Outline
from orchestrator.storage import Location
from orchestrator.training.distributed.gathering import rows_of
from testing.pipelines import FAMILIES

WEIGHTS = "diffusion_pytorch_model.safetensors"


def loaded(path, sharded, family=None, **settings):
    model = Model(path=str(path), **{"method": "lora"} | settings)
    return trainable.load(family or catalog.identify(model), model, torch.bfloat16, 7, sharded=sharded)


def assert_read_alike(path, **settings):
    whole, model = loaded(path, False, **settings), loaded(path, True, **settings)
    read = {one: torch.full(one.shape, torch.nan, dtype=one.dtype) for one in model.outline.stored}
    for rank in range(3):
        own = partial(rows_of, rank=rank, ranks=3)
        model.outline.read({one: to[own(len(to)).start : own(len(to)).stop] for one, to in read.items()}, own)
    found = {name: read.get(one, one) for name, one in model.named_parameters()} | dict(model.named_buffers())
    torch.testing.assert_close(found, dict(whole.named_parameters()) | dict(whole.named_buffers()), rtol=0, atol=0)
    assert list(trainable.trainable_parameters(model)) == list(trainable.trainable_parameters(whole))
    return found


@pytest.fixture
def own_ddpm(ddpm, tmp_path):
    """A copy, and the folder of its weights."""
    shutil.copytree(ddpm, tmp_path / "base")
    return tmp_path / "base", next((tmp_path / "base").rglob(WEIGHTS)).parent


@pytest.mark.parametrize("name", FAMILIES)
def test_three_ranks_rows_make_the_same_base_and_the_same_new_adapter(tiny, name):
    assert_read_alike(tiny(name))


def test_merged_adapters_and_layers_that_stay_in_fp32(sd, tmp_path, monkeypatch):
    monkeypatch.setattr(diffusers.UNet2DConditionModel, "_keep_in_fp32_modules", ["time_embedding"])
    layers = adapters.layers_of(catalog.identify(Model(path=str(sd))).load("unet", torch.float32))
    name, layer = next((name, layer) for name, layer in layers.items() if name.endswith("to_q"))
    adapter = adapters.Adapter(torch.randn(1, layer.in_features), torch.randn(layer.out_features, 1), 2)
    adapters.write_diffusers({"unet": {name: adapter}}, file := tmp_path / "merged.safetensors")
    found = assert_read_alike(sd, merge=[str(file)])
    assert not torch.allclose(found[f"unet.{name}.base_layer.weight"].float(), layer.weight, atol=0.01)
    assert found["unet.time_embedding.linear_1.weight"].dtype == torch.float32


def test_the_first_ddpms_names_in_fp16(own_ddpm):
    base, folder = own_ddpm
    tensors = {name: one.half() for name, one in load_file(folder / WEIGHTS).items()}
    renamed = {name.replace("to_q", "query").replace("to_out.0", "proj_attn"): one for name, one in tensors.items()}
    assert renamed.keys() != tensors.keys()
    save_file(renamed, folder / WEIGHTS)
    assert_read_alike(base, method="full")


def test_a_denoiser_is_saved_a_tensor_at_a_time_in_several_files_and_read_from_them(own_ddpm, monkeypatch):
    base, folder = own_ddpm
    monkeypatch.setattr(saving, "_FILE_BYTES", (folder / WEIGHTS).stat().st_size // 2)
    new = {name: one + 1 for name, one in load_file(folder / WEIGHTS).items()}
    built = Outline.of(catalog.identify(Model(path=str(base))), torch.float32)
    (folder / WEIGHTS).unlink()
    saving.save(built.modules["unet"], tensor_files.LazyTensors(new, new.get), torch.float32, folder)
    assert len(list(folder.glob("*.safetensors"))) > 1
    torch.testing.assert_close(diffusers.UNet2DModel.from_pretrained(folder).state_dict(), new)
    assert_read_alike(base, method="full")


def test_a_denoiser_with_a_parameter_that_never_trains_is_exported(own_ddpm, tmp_path):
    base, folder = own_ddpm
    config = diffusers.UNet2DModel.load_config(folder) | {"time_embedding_type": "fourier"}
    diffusers.UNet2DModel.from_config(config).save_pretrained(folder)
    family = catalog.identify(model := Model(path=str(base), method="full"))
    trained = trainable.trainable_parameters(trainable.load(family, model, torch.float32, 0))
    new = {name: one.detach() + 1 for name, one in trained.items()}
    expected = load_file(folder / WEIGHTS) | {name.removeprefix("unet."): one for name, one in new.items()}
    modules = export.modules_to_save(family, model, tensor_files.LazyTensors(new, new.get))
    modules["unet"].save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(load_file(tmp_path / "saved" / WEIGHTS), expected)


def test_what_cannot_be_read_by_rows_is_loaded_or_refused_as_without_sharding(own_ddpm):
    base, folder = own_ddpm
    family = catalog.identify(Model(path=str(base)))
    stock = family.load_weights
    family.load_weights = lambda *given: stock(*given)
    assert loaded(base, True, family).outline is None

    content, tensors = (folder / WEIGHTS).read_bytes(), load_file(folder / WEIGHTS)
    torch.save(tensors, folder / "diffusion_pytorch_model.bin")
    for damaged, message in ((save(dict(list(tensors.items())[1:])), "lack 1 tensor"), (content[:-4], "Cannot load")):
        (folder / WEIGHTS).write_bytes(damaged)
        with pytest.raises(JobError, match=message):
            loaded(base, True)
    (folder / WEIGHTS).unlink()
    assert loaded(base, True).outline is None


def test_files_are_the_librarys_byte_for_byte(tmp_path):
    tensors = {"b": torch.randn(3, 2), "a": torch.randn(3).bfloat16(), "step": torch.tensor(2.0), "n": torch.arange(3)}
    content = b"".join(tensor_files.pieces(tensor_files.LazyTensors(tensors, tensors.get), {"note": "one"}))
    assert content == save(tensors, {"note": "one"})
    (file := Location.parse(tmp_path / "file")).write(content)
    stored, notes = tensor_files.header(file)
    read = {name: torch.zeros_like(one) for name, one in tensors.items()}
    tensor_files.read_into((stored[name], one) for name, one in read.items())
    torch.testing.assert_close(read, tensors)
    assert notes == {"note": "one"}
