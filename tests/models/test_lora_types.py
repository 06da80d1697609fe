"""DoRA, LoKr and LoHa, convolutions and ranks by pattern: in a step, in a run and in files. peft is the oracle."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoHaConfig, LoKrConfig, LoraConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_file

from orchestrator import Job, JobError
from orchestrator.models import trainable
from orchestrator.models.io.parts import LORA_FILE
from orchestrator.models.methods import lora_layers
from orchestrator.models.methods.lora_resizing import resized
from orchestrator.planning import empty
from orchestrator.runfolder.origin import Origin
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.precision import Precision
from orchestrator.training.step import TrainStep
from testing import steps
from testing.capture import CPU, audit, meta_train_step
from testing.helpers import weights_of as checkpoint_of
from testing.in_process import train_here
from testing.pipelines import job_of, stock
from tests.models.loras import (
    ALPHA,
    RANK,
    TYPES,
    as_if_trained,
    built,
    drawn,
    family_of,
    keyed,
    merged_by_peft,
    merged_from,
    part_of,
    saved,
    weights_of,
)
from tests.models.test_capture import prepared  # noqa: F401
from tests.models.test_lora_layouts import STEM, UNET, checked
from tests.models.test_outline import assert_read_alike
from tests.runfolder.test_card import run_snippet

VARIANTS = TYPES[1:]
# Linear layers, both kinds of convolution and the CLIP, with LoKr's second matrix both whole and of a low rank.
WIDE = {
    "rank": 1,
    "alpha": ALPHA,
    "conv_rank": 2,
    "conv_alpha": 1,
    "rank_pattern": {"attn1.to_k": 4, r"text_encoder\..*q_proj": 3},
    "alpha_pattern": {"to_out.0": 0.5},
    "text_encoder": True,
}
CONV = "down_blocks.0.resnets.0.conv1"


def settings(kind, **more):
    return f"model.lora={json.dumps(WIDE | {'type': kind} | more)}"


def adapted(modules):
    return {name: one for name, one in torch.nn.ModuleDict(modules).named_modules() if hasattr(one, "base_layer")}


def modules_of(pipeline):
    return {part: one for part, one in pipeline.components.items() if isinstance(one, torch.nn.Module)}


def input_for(layer):
    base = layer.base_layer
    return (
        torch.randn(2, 3, base.in_features)
        if isinstance(base, torch.nn.Linear)
        else torch.randn(2, base.in_channels, 4, 4)
    )


def with_weight(layer, weight, x):
    return torch.func.functional_call(layer.base_layer, {"weight": weight}, x)


def test_each_layer_gets_its_rank_and_alpha(least_sd):
    def sizes(**lora):
        return {
            name: (one.r["default"], one.lora_alpha["default"])
            for name, one in adapted(built(least_sd, **lora)).items()
        }

    found = sizes(**WIDE)
    assert found[f"unet.{UNET}"] == found["unet.down_blocks.0.resnets.0.time_emb_proj"] == (1, ALPHA)
    assert found[f"unet.{CONV}"] == (2, 1) and found["unet.up_blocks.0.resnets.0.conv_shortcut"] == (1, ALPHA)
    assert found[f"unet.{UNET.replace('to_q', 'to_k')}"] == (4, ALPHA) and "unet.conv_in" not in found
    assert found[f"unet.{UNET.replace('to_q', 'to_out.0')}"] == (1, 0.5)
    assert found["text_encoder.encoder.layers.0.self_attn.q_proj"] == (3, ALPHA)
    assert set(sizes(rank_pattern={"attn1.*": 2, "to_q": 5}).values()) == {(2, 2), (5, 5), (16, 16)}
    assert sizes(rank_pattern={"attn1.*": 2, "to_q": 5})[f"unet.{UNET}"] == (2, 2)
    with pytest.raises(JobError, match="rank_pattern: no adapted layer is called 'conv1'"):
        sizes(rank_pattern={"conv1": 2})


def test_patterns_keep_their_dots(least_sd):
    job = job_of(
        least_sd, "data", "run", "model.lora.rank_pattern={ff.net.2: 4}", "model.lora.rank_pattern.blocks.[0].x=2"
    )
    assert job.model.lora.rank_pattern == {"ff.net.2": 4, "blocks.[0].x": 2}
    assert Job.from_dict(job.to_dict()) == job.replace({"train.seed": job.train.seed}) == job
    assert job.replace({"model.lora": {"rank_pattern": {"to_out.0": 1}}}).model.lora.rank_pattern == {"to_out.0": 1}


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("sd", "lokr_factor=4", "is for LoKr"),
        ("sd", "conv_alpha=4", "layers that model.lora.conv_rank adds"),
        ("sd", "rank_pattern={'to_(': 4}", r"rank_pattern: 'to_\(' is no valid pattern"),
        ("flux", "conv_rank=4", "has no UNet"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(tiny, photos, tmp_path, name, setting, message):
    with pytest.raises(JobError, match=message):
        checked(tiny(name), photos, tmp_path, f"model.lora.{setting}")


@pytest.mark.parametrize("kind", VARIANTS)
def test_a_layer_computes_what_pefts_does_and_its_strength_leads_to_the_base(least_sd, kind):
    for layer in adapted(built(least_sd, **WIDE, type=kind)).values():
        torch.testing.assert_close(layer(x := input_for(layer)), layer.base_layer(x))
    model = as_if_trained(least_sd, **WIDE, type=kind)
    weights, layer = merged_by_peft(model), model.get_submodule(f"unet.{UNET}")
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x := input_for(layer)), layer(x))
    for name, layer in adapted(model).items():
        x, own = input_for(layer), list(trainable.trainable_parameters(layer).values())
        with lora_layers.scaled([layer], 0.25):
            torch.testing.assert_close(
                layer(x), with_weight(layer, layer.base_layer.weight.lerp(weights[name], 0.25), x)
            )
        ours = layer(x)
        if kind == "dora":
            layer.lora_variant["default"] = type(layer.lora_variant["default"]).__base__()
        else:
            layer.__class__ = type(layer).__bases__[1]
        assert type(getattr(layer, "lora_variant", {}).get("default", layer)).__module__.startswith("peft.")
        found, wanted = ((one, torch.autograd.grad(one.square().mean(), own)) for one in (ours, layer(x)))
        torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("kind", TYPES)
def test_dropout_is_on_the_adapters_input_alone_and_only_in_training(least_sd, kind):
    model, name = as_if_trained(least_sd, type=kind, dropout=0.5), f"unet.{UNET.replace('to_q', 'to_out.0')}"
    layer, whole = model.get_submodule(name), merged_by_peft(model)[name]
    x, weight = input_for(layer), layer.base_layer.weight
    torch.testing.assert_close(layer(x), with_weight(layer, whole, x))
    if kind == "dora":
        weight = weight * (whole.norm(dim=1) / (weight + layer.get_delta_weight("default")).norm(dim=1))[:, None]
    torch.manual_seed(0)
    wanted = with_weight(layer, weight, x) + torch.nn.functional.dropout(x, 0.5) @ (whole - weight).T
    torch.manual_seed(0)
    torch.testing.assert_close(layer.train()(x), wanted)


@pytest.mark.parametrize("kind", VARIANTS)
def test_a_step_can_be_captured(prepared, least_sd, kind):  # noqa: F811
    config = prepared(least_sd, "model.method=lora", "model.lora.text_encoder=true")
    job = job_of(least_sd, "data", "run", "model.method=lora", settings(kind))
    train = config[1].model_copy(update={"gradient_checkpointing": True})
    train_step = meta_train_step(trainable.load(config[0].model.family, job.model, torch.float32, 0), train)
    assert audit(train_step, train, config[2]) == [] and train_step._eager_reason is None


@pytest.mark.parametrize("kind", VARIANTS)
def test_the_loss_falls_and_memory_settings_keep_the_gradient(least_sd, kind):
    job, family, inputs = steps.prepared(least_sd, "model.lora.text_encoder=true")
    own = settings(kind)
    wanted = steps.gradient(steps.step_of(job, family, own), inputs)
    recomputed = steps.step_of(job, family, own, "train.gradient_checkpointing=true", "model.offload=1")
    assert recomputed.placement.offload.count == 1
    torch.testing.assert_close(steps.gradient(recomputed, inputs), wanted)
    # Only DoRA reads the base's weights.
    for precision, tolerance in (("nf4", 0.4), ("fp8", 0.1), ("int8", 0.1))[: 3 if kind == "dora" else 1]:
        found = steps.gradient(steps.step_of(job, family, own, f"model.quantize={precision}"), inputs)
        assert 0 < (found - wanted)[:-1].norm() < tolerance * wanted[:-1].norm(), precision

    job = Job.from_dict(job.to_dict(), [own])
    assert empty.traced(family, job, torch.bfloat16, 16)[1].flops > 0
    world = DistributedContext(CPU)
    step = TrainStep(trainable.load(family, job.model, torch.float32, 0), job.train, Precision("fp32", CPU), world)
    before = {name: one.detach().clone() for name, one in step.parameters.items()}
    optimizer, losses = torch.optim.Adam(step.parameters.values(), 0.01), []
    for _ in range(6):
        losses.append(steps.gradient(step, inputs)[-1])
        optimizer.step()
    assert losses[-1] < 0.95 * losses[0]
    assert [name for name, one in step.parameters.items() if torch.equal(one, before[name])] == []


@pytest.fixture(scope="module")
def run_of(least_sd, photos, tmp_path_factory):
    more = ("train.steps=2", "train.batch_size=2", "train.learning_rate=0.05", "train.ema_decay=0.5")

    @functools.cache
    def run_of(kind):
        own = (settings(kind, dropout=0.1), "validation.inference_steps=1")
        return train_here(job_of(least_sd, photos, tmp_path_factory.mktemp(kind) / "run", *own, *more))

    return run_of


@pytest.mark.parametrize("kind", VARIANTS)
def test_a_run_that_is_carried_on_is_the_same(run_of, tmp_path, kind):
    job = (run := run_of(kind)).job.replace({"output": str(tmp_path / "run")})
    train_here(job.replace({"train.steps": 1}))
    with pytest.raises(JobError, match=r"other settings: model\.lora\.type"):
        train_here(job.replace({"model.lora.type": "lora"}))
    torch.testing.assert_close(checkpoint_of(train_here(job)), checkpoint_of(run), rtol=0, atol=0)
    assert (tmp_path / "run/model" / LORA_FILE).read_bytes() == Path(run.path, "model", LORA_FILE).read_bytes()


@pytest.mark.parametrize("kind", VARIANTS)
def test_every_way_to_use_a_run_gives_its_weights(run_of, least_sd, photos, tmp_path, monkeypatch, kind):
    run = run_of(kind)
    wanted = merged_by_peft(modules_of(run.pipeline(step=2)))

    def assert_merged(pipeline):
        parts = torch.nn.ModuleDict(modules_of(pipeline))
        torch.testing.assert_close({name: parts.get_parameter(f"{name}.weight") for name in wanted}, wanted)

    torch.testing.assert_close(merged_by_peft(modules_of(run.pipeline())), wanted)
    assert_merged(stock(run.export(tmp_path / "merged", "merged")))
    kohya = run.export(tmp_path / "lora.safetensors", "kohya")
    torch.testing.assert_close(merged_from(least_sd, kohya), wanted)
    for format in ("kohya", "diffusers") if kind == "dora" else ():
        halved = run.export(tmp_path / f"{format}-bf16", format, dtype="bf16")
        tensors = load_file(halved if halved.is_file() else halved / LORA_FILE)
        assert {one.dtype for key, one in tensors.items() if "dora" in key or "magnitude" in key} == {torch.float32}
    higher = run.job.model.lora.model_dump() | {"init": str(kohya), "rank": 3, "alpha": 2, "conv_rank": 3}
    torch.testing.assert_close(merged_by_peft(built(least_sd, **higher)), wanted)
    loaded = run_snippet(run, least_sd, tmp_path / "card", monkeypatch)["pipeline"]
    torch.testing.assert_close(merged_by_peft(modules_of(loaded)), wanted)
    if kind != "dora":  # the rest is the same for all, and only magnitudes would be dropped without an error
        return

    on_top = train_here(job_of(run.path, photos, tmp_path / "next", "train.steps=1", "validation.inference_steps=1"))
    (tmp_path / "next-card/path/to").mkdir(parents=True)
    (tmp_path / "next-card/path/to" / LORA_FILE).symlink_to(Path(run.path, "model", LORA_FILE))
    (loaded := run_snippet(on_top, least_sd, tmp_path / "next-card", monkeypatch)["pipeline"]).unload_lora_weights()
    assert_merged(loaded)


def test_samples_at_no_strength_and_the_base_of_a_sheet_are_the_base(run_of, tmp_path):
    run = run_of("dora")  # which is not the base with its weights or its alpha at zero

    def drawn_by(name, **options):
        paths = run.sample(tmp_path / name, "a fox", count=1, **options)
        return [np.asarray(Image.open(path), dtype=float) for path in paths[:-1]]

    (none,), (trained,), sheet = drawn_by("none", lora_strength=0), drawn_by("trained"), drawn_by("sheet", step=[2])
    assert np.abs(trained - none).max() > 5
    np.testing.assert_allclose(sheet, [none, trained], atol=1)


def test_a_branch_may_raise_ranks_but_keeps_the_type(run_of, tmp_path):
    job = (run := run_of("lokr")).job.replace({"output": str(tmp_path / "branch"), "train.steps": 3})
    origin = Origin.parse(f"{run.path}@2")
    with pytest.raises(JobError, match=r"model\.lora\.type was \w+, and a branch must keep it"):
        train_here(job.replace({"model.lora.type": "lora"}), origin=origin)
    with pytest.raises(JobError, match=r"model\.lora\.conv_rank was 2, .* does not fit into 1"):
        train_here(job.replace({"model.lora.conv_rank": 1}), origin=origin)
    changes = {"model.lora": {"rank": 2, "alpha": 1, "conv_rank": 3}}
    assert train_here(job.replace(changes), origin=origin).summary["steps"] == 3


@pytest.mark.parametrize("kind", TYPES)
def test_resized_adapters_have_the_same_effect(least_sd, kind):
    old = as_if_trained(least_sd, **WIDE, type=kind)
    new = built(least_sd, **WIDE | {"rank": 3, "alpha": 2, "conv_rank": 3, "conv_alpha": 5}, type=kind)
    parameters, loras = trainable.trainable_parameters(new), (old.method.model.lora, new.method.model.lora)
    shapes = {name: one.shape for name, one in parameters.items()}
    for name, one in resized(weights_of(old), *loras, shapes, 0).items():
        parameters.pop(name).data.copy_(one)
    assert not parameters
    torch.testing.assert_close(merged_by_peft(new), merged_by_peft(old))


def test_a_branch_keeps_the_layers_of_init_and_a_doras_adds_none(least_sd, photos, tmp_path):
    file = saved(tmp_path / "a.safetensors", keyed("lora_unet_conv_in", *drawn((16, 4, 3, 3))))
    own = f"model.lora={{type: dora, rank: 2, targets: to_q, init: {file}}}"
    run = train_here(job_of(least_sd, photos, tmp_path / "run", own, "train.steps=1", "train.batch_size=2"))
    job, origin = run.job.replace({"output": str(tmp_path / "b"), "train.steps": 2}), Origin.parse(f"{run.path}@1")
    with pytest.raises(JobError, match=r"cannot add layers, such as unet.*to_k\. Give the run as model\.lora\.init"):
        train_here(job.replace({"model.lora.targets": "to_[qk]"}), origin=origin)
    train_here(job.replace({"model.lora.rank": 3}), origin=origin)
    assert load_file(tmp_path / "b/model" / LORA_FILE)["unet.conv_in.lora_A.weight"].shape == (3, 4, 3, 3)


@pytest.mark.parametrize("kind", TYPES)
def test_workers_that_read_rows_merge_the_same(least_sd, tmp_path, kind):
    model = as_if_trained(least_sd, **WIDE | {"text_encoder": False, "rank_pattern": {}}, type=kind)
    model.method.export(weights_of(model), "diffusers", 16, tmp_path)
    assert_read_alike(least_sd, merge=[str(tmp_path)], lora={"type": "loha" if kind == "dora" else kind})


@pytest.mark.parametrize("format", ["diffusers", "kohya"])
@pytest.mark.parametrize(
    ("name", "kind"), [("sd", "lora"), ("flux2-klein", "lora"), ("flux2-klein", "lokr"), ("z-image", "lokr")]
)
def test_stock_diffusers_loads_ranks_that_differ(tiny, least_sd, tmp_path, name, kind, format):
    base = least_sd if name == "sd" else tiny(name)
    own = WIDE if name == "sd" else {"rank_pattern": {"to_k": 1, "to_v": 3}, "alpha_pattern": {"to_q": 0.5}}
    model = as_if_trained(base, **own, type=kind)
    model.method.export(weights_of(model), format, 16, tmp_path)
    (pipeline := stock(base)).load_lora_weights(tmp_path, weight_name=next(tmp_path.iterdir()).name)
    found, wanted = merged_by_peft(modules_of(pipeline)), merged_by_peft(model)
    torch.testing.assert_close({name: found[name] for name in wanted}, wanted)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("dora", LoraConfig(r=2, lora_alpha=3, use_dora=True, init_lora_weights=False)),
        ("loha", LoHaConfig(r=2, alpha=3, init_weights=False)),
        ("lokr", LoKrConfig(r=1, alpha=3, decompose_both=True, rank_pattern={"to_k": 5}, init_weights=False)),
    ],
)
def test_pefts_own_folder_is_an_init(least_sd, tmp_path, kind, config):
    config.target_modules = ["to_q", "to_k", "conv1"]
    theirs = get_peft_model(family_of(least_sd).load("unet", torch.float32), config)
    theirs.save_pretrained(tmp_path)
    ours = built(least_sd, type=kind, init=str(tmp_path), rank=4, alpha=1, targets=["to_q"])
    torch.testing.assert_close(merged_by_peft(ours), merged_by_peft({"unet": theirs.base_model.model}))


def test_lycoris_does_not_scale_whole_matrices_and_a_fused_product_can_only_be_merged(tiny, tmp_path):
    weights = dict(part_of(base := tiny("flux"), "transformer").transformer_blocks[0].attn.named_parameters())
    whole = torch.cat([weights[f"to_{one}.weight"] for one in "qkv"])
    first, second = torch.randn(2, 2), torch.randn(len(whole) // 2, whole.shape[1] // 2)
    tensors = {"lokr_w1": first, "lokr_w2": second, "alpha": torch.tensor(1e4)}
    file = saved(
        tmp_path / "a.safetensors",
        {f"lora_unet_double_blocks_0_img_attn_qkv.{key}": one for key, one in tensors.items()},
    )
    torch.testing.assert_close(torch.cat(list(merged_from(base, file).values())), whole + torch.kron(first, second))
    with pytest.raises(JobError, match=r"is for a fused layer.* Give it as model\.merge"):
        built(base, type="lokr", init=str(file))


def test_a_plain_lora_starts_a_dora(least_sd, tmp_path):
    file = saved(tmp_path / "a.safetensors", keyed(STEM, *drawn((16, 16))))
    found = merged_by_peft(built(least_sd, type="dora", init=str(file), rank=RANK))
    torch.testing.assert_close(found[f"unet.{UNET}"], merged_from(least_sd, file)[f"unet.{UNET}"])


@pytest.mark.parametrize(
    ("trained", "given", "message"),
    [
        ({"type": "loha"}, {}, r"holds a LoHa, and model.lora.type is lora. Set model.lora.type=loha"),
        ({"type": "dora"}, {"type": "lokr"}, r"Set model.lora.type=dora"),
        ({"type": "loha"}, {"type": "loha", "rank": 1}, r"has rank 2. Set model.lora.rank"),
        ({"conv_rank": 4}, {"conv_rank": 3}, r"has rank 4 at unet.*conv\d. Set model.lora.conv_rank"),
        ({"type": "lokr", "lokr_factor": 2}, {"type": "lokr"}, r"lokr_factor as it was in training, which may be 2"),
        ({"type": "lokr", "rank": 64}, {"type": "lokr", "rank": 1}, r"needs rank 4 .* Set model.lora.rank"),
    ],
)
def test_an_init_of_another_type_or_size_is_refused(least_sd, photos, tmp_path, trained, given, message):
    model = as_if_trained(least_sd, **trained)
    model.method.export(weights_of(model), "diffusers", 16, tmp_path)
    with pytest.raises(JobError, match=message):
        checked(least_sd, photos, tmp_path, f"model.lora={json.dumps(given)}", f"model.lora.init={tmp_path}")
        built(least_sd, **given, init=str(tmp_path))
