"""Exports that are written a tensor at a time, against what the libraries save, and their precision."""

import json
import shutil
from unittest import mock

import diffusers
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from orchestrator import JobError
from orchestrator.job import Model
from orchestrator.models import catalog, export, trainable
from orchestrator.models.family import Family
from orchestrator.models.io import adapters, precisions, saving, tensor_files
from orchestrator.models.method import method_of
from orchestrator.models.methods.lora import LoRA
from testing.helpers import command_here
from testing.in_process import train_here
from testing.pipelines import job_of, stock
from tests.models.test_single_files import clip_of, open_clip_of, saved, unet_of, vae_of

WEIGHTS = "diffusion_pytorch_model.safetensors"


def never_loading():
    return mock.patch.object(Family, "load", side_effect=AssertionError, __module__="orchestrator.models.family")


def some_adapters(module):
    layers = [pair for pair in adapters.layers_of(module).items() if "lm_head" not in pair[0]]
    return {
        name: adapters.Adapter(torch.randn(2, layer.weight[0].numel()), torch.randn(len(layer.weight), 2), 3)
        for name, layer in (layers[0], layers[-1])
    }


def assert_same_files(found, wanted):
    assert sorted(one.name for one in found.iterdir()) == sorted(one.name for one in wanted.iterdir())
    for file in wanted.iterdir():
        if file.suffix == ".json":
            assert json.loads((found / file.name).read_text()) == json.loads(file.read_text())
        else:
            torch.testing.assert_close(load_file(found / file.name), load_file(file), rtol=0, atol=0)


def assert_saved_as_if_loaded(model, parts, folder):
    family = catalog.identify(model)
    for part in parts:
        whole = family.load(part, torch.float32)
        adapters.merge(whole, trained := some_adapters(whole))
        whole.save_pretrained(folder / "whole" / part)
        with never_loading():
            export.base_to_save(family, part, trained, None).save_pretrained(folder / "unread" / part)
        assert_same_files(folder / "unread" / part, folder / "whole" / part)


def dtypes_in(folder):
    """Of the floating tensors, by file and name."""
    files = [folder] if folder.is_file() else folder.rglob("*.safetensors")
    tensors = {f"{file.parent.name}/{name}": one for file in files for name, one in load_file(file).items()}
    return {name: one.dtype for name, one in tensors.items() if one.is_floating_point()}


@pytest.mark.parametrize("name", ["pixart-sigma", "sd3", "flux2-klein", "qwen-image", "sana"])
def test_each_part_is_merged_unread_into_the_files_that_its_library_saves(tiny, tmp_path, name):
    family = catalog.identify(model := Model(path=str(tiny(name))))
    assert_saved_as_if_loaded(model, (family.denoiser_folder, "vae", *family.text_parts), tmp_path)


def test_so_is_a_single_file_with_a_lora_in_its_base(tiny, tmp_path):
    pipeline = stock(tiny("sdxl"))
    tensors = unet_of(pipeline.unet) | vae_of(pipeline.vae) | open_clip_of(pipeline.text_encoder_2)
    tensors |= clip_of(pipeline.text_encoder, "conditioner.embedders.0")
    file = saved(tmp_path / "base.safetensors", {name: one.half() for name, one in tensors.items()})
    parts = ("unet", "text_encoder", "text_encoder_2")
    lora = {part: some_adapters(getattr(pipeline, part)) for part in parts[1:]}
    adapters.write_diffusers(lora, tmp_path / "lora.safetensors")
    model = Model(path=str(file), config=str(tiny("sdxl")), merge=[str(tmp_path / "lora.safetensors")])
    assert_saved_as_if_loaded(model, (*parts, "vae"), tmp_path)


@pytest.mark.parametrize(("name", "method"), [("sd", "full"), ("sd", "controlnet"), ("pixart-sigma", "controlnet")])
def test_trained_weights_are_saved_without_loading_the_base(tiny, tmp_path, name, method):
    family = catalog.identify(model := Model(path=str(tiny(name)), method=method))
    whole = trainable.load(family, model, torch.float32, 0)
    weights = {key: one.detach().add_(1) for key, one in trainable.trainable_parameters(whole).items()}
    whole["unet" if method == "full" else method].save_pretrained(tmp_path / "whole")
    with never_loading():
        method_of(family, model).export(weights, "diffusers", 16, tmp_path / "out")
        with pytest.raises(JobError, match="not the one that this run was trained from"):
            method_of(family, model).export(dict(list(weights.items())[1:]), "diffusers", 16, tmp_path / "other")
    assert_same_files(tmp_path / "out" / ("unet" if method == "full" else ""), tmp_path / "whole")


def test_random_features_of_a_model_from_scratch_are_exported_as_they_trained(ddpm, photos, tmp_path):
    config = json.loads(next(ddpm.rglob(WEIGHTS)).with_name("config.json").read_text()) | {
        "time_embedding_type": "fourier"
    }
    (file := tmp_path / "config.json").write_text(json.dumps(config))
    built, load = [], trainable.load
    with mock.patch.object(trainable, "load", lambda *given: built.append(load(*given)) or built[-1]):
        run = train_here(job_of(file, photos, tmp_path / "run", "train.steps=1"))
    trained = built[0].denoiser.time_proj.weight
    for folder in (tmp_path / "run/model", run.export(tmp_path / "out")):
        assert torch.equal(load_file(folder / "unet" / WEIGHTS)["time_proj.weight"], trained)
    assert torch.equal(run.pipeline(step=1).unet.time_proj.weight, trained)


def test_dtype_sets_the_precision_of_every_format(least_sd, photos, tmp_path, capsys):
    base = shutil.copytree(least_sd, tmp_path / "base")
    torch.save(load_file(base / "vae" / WEIGHTS), base / "vae/diffusion_pytorch_model.bin")
    (base / "vae" / WEIGHTS).unlink()
    run = train_here(job_of(base, photos, tmp_path / "run", "train.steps=1", "model.lora={rank: 2, alpha: 257}"))

    assert command_here("export", run.path, "--to", tmp_path / "fp16", "--format", "merged", "--dtype", "fp16") == 0
    assert set(dtypes_in(tmp_path / "fp16").values()) == {torch.float16}
    assert {one.dtype for one in torch.load(tmp_path / "fp16/vae/diffusion_pytorch_model.bin").values()} == {torch.half}
    halved, whole = stock(tmp_path / "fp16"), stock(run.export(tmp_path / "fp32", "merged"))
    for part in ("unet", "vae", "text_encoder"):
        rounded = {name: one.half().float() for name, one in getattr(whole, part).state_dict().items()}
        torch.testing.assert_close(getattr(halved, part).state_dict(), rounded, rtol=0, atol=0)

    for format in ("diffusers", "kohya"):
        run.export(tmp_path / format, format, dtype="bf16"), run.export(tmp_path / f"{format}-plain", format)
        file, plain = (next((tmp_path / name).iterdir()) for name in (format, f"{format}-plain"))
        rounded = {name: one.bfloat16() if one.ndim else one for name, one in load_file(plain).items()}
        torch.testing.assert_close(load_file(file), rounded, rtol=0, atol=0)
        assert safe_open(file, "pt").metadata() == safe_open(plain, "pt").metadata()
        whole.load_lora_weights(file.parent, weight_name=file.name, adapter_name=format)
    assert whole.get_list_adapters() == {"unet": ["diffusers", "kohya"]}

    assert command_here("export", run.path, "--to", tmp_path / "other", "--dtype", "fp8") == 2
    assert "Choose one of fp32, bf16, fp16" in capsys.readouterr().err


@pytest.mark.parametrize("part", ["unet", "vae"])
def test_a_weight_beyond_fp16_is_named(least_sd, tmp_path, part):
    base = shutil.copytree(least_sd, tmp_path / "base")
    tensors = load_file(base / part / WEIGHTS)
    tensors[name := min(tensors)].view(-1)[0] = -70_000
    save_file(tensors, base / part / WEIGHTS)
    family = catalog.identify(Model(path=str(base)))

    def write(precision):
        modules = {"unet": export.base_to_save(family, "unet", {}, precision)}
        export.write_pipeline(family, modules, 16, tmp_path / str(precision), precision)

    with pytest.raises(JobError, match=f"{name} of the .* reaches 70000, and fp16 ends at 65504. .* --dtype bf16"):
        write(torch.float16)
    write(torch.bfloat16)
    assert load_file(tmp_path / "torch.bfloat16" / part / WEIGHTS)[name].min() == torch.tensor(-70_000).bfloat16()


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_layers_stay_in_fp32_where_their_library_keeps_them(tiny, tmp_path, monkeypatch, precision):
    monkeypatch.setattr(diffusers.PixArtTransformer2DModel, "_keep_in_fp32_modules", ["scale_shift_table"])
    monkeypatch.setattr(saving, "_FILE_BYTES", 20_000)
    family = catalog.identify(Model(path=str(tiny("pixart-sigma"))))
    for name, early in (("written", precision), ("converted", None)):
        modules = {"transformer": export.base_to_save(family, "transformer", {}, early)}
        export.write_pipeline(family, modules, 16, tmp_path / name, early)
        precisions.convert(tmp_path / name, precision)
        found = dtypes_in(tmp_path / name)
        loaded = {part: family.load(part, precision).state_dict() for part in ("transformer", "text_encoder", "vae")}
        assert found == {key: loaded[key.partition("/")[0]][key.partition("/")[2]].dtype for key in found}
        assert set(found.values()) == {precision, torch.float32}
        index = json.loads((tmp_path / name / "transformer" / f"{WEIGHTS}.index.json").read_text())
        assert index["metadata"]["total_size"] == sum(one.nbytes for one in loaded["transformer"].values())


def test_an_opened_file_outlasts_its_deletion(tmp_path):
    save_file(tensors := {"a": torch.randn(3, 2).bfloat16(), "none": torch.zeros(0)}, tmp_path / "file")
    with tensor_files.opened(tmp_path / "file") as (read, _):
        (tmp_path / "file").unlink()
        torch.testing.assert_close(dict(read), tensors)


def test_another_packages_export_gets_a_real_dictionary(sd, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(LoRA, "export", lambda _, weights, format, side, to: save_file(weights, to / "own.safetensors"))
    run = train_here(job_of(sd, photos, tmp_path / "run", "train.steps=1"))
    written = [
        load_file(folder / "own.safetensors") for folder in (tmp_path / "run/model", run.export(tmp_path / "to"))
    ]
    torch.testing.assert_close(*written)
