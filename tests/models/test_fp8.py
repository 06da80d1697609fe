"""Frozen weights in fp8, and products in fp8, against the same weights in fp32."""

import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from orchestrator.job import Model
from orchestrator.logs import collected_warnings
from orchestrator.models import catalog, fp8_products, trainable
from orchestrator.models.fp8 import Fp8Linear
from orchestrator.models.fp8_products import E4M3
from orchestrator.models.quantize import quantize, quantized_layers
from testing import sizes
from testing.helpers import column
from testing.in_process import train_here
from testing.pipelines import job_of

both_products = pytest.mark.parametrize("matmul", [False, True], ids=["upcast", "matmul"])


@pytest.fixture(autouse=True)
def untried():
    fp8_products._passes_trial.cache_clear()
    yield
    fp8_products._passes_trial.cache_clear()


def layers(matmul=False, inputs=40, outputs=72, bias=True):
    """One in fp8, and a plain one with its rounded weights."""
    torch.manual_seed(0)
    plain = nn.Linear(inputs, outputs, bias).requires_grad_(False)
    layer = Fp8Linear(plain, matmul)
    plain.weight.copy_(layer.weight.float() * layer.scale[:, None])
    return layer, plain


def tokens(width=40, seed=1):
    return torch.randn(3, 7, width, generator=torch.Generator().manual_seed(seed))


def both_ways(layer, x, dtype=None):
    x = x.clone().requires_grad_()
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        output = layer(x)
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
    return output.detach(), torch.autograd.grad(output, x, gradient.to(output.dtype))[0]


def error(got, expected):
    return float((got.float() - expected).norm() / expected.norm())


def test_each_row_keeps_its_precision_whatever_its_size():
    plain = nn.Linear(1024, 300)
    plain.weight.data *= torch.logspace(-20, 20, 300)[:, None]
    plain.weight.data[7] = 0
    layer = Fp8Linear(plain)
    assert type(layer.weight) is nn.Parameter and layer.weight.dtype == E4M3 and not layer.weight.requires_grad
    restored, whole = layer.weight.double() * layer.scale[:, None], plain.weight.double()
    assert ((restored - whole).norm(dim=1) <= 0.03 * whole.norm(dim=1)).all()


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-6), (torch.bfloat16, 1e-2), (torch.float16, 1e-3)])
@pytest.mark.parametrize("sides", [(40, 72), (32, 48)])
@both_products
def test_the_output_and_the_gradient_are_those_of_the_rounded_weight(matmul, sides, dtype, tolerance):
    (layer, plain), x = layers(matmul, *sides), tokens(sides[0])
    with collected_warnings() as warnings:
        got = both_ways(layer, x, dtype)
    assert got[0].dtype == (dtype or torch.float32) and not warnings
    for own, expected in zip(got, both_ways(plain, x), strict=True):
        assert 0.015 < error(own, expected) < 0.04 if matmul else error(own, expected) < tolerance


@both_products
def test_a_bias_that_trains_gets_its_gradient(matmul):
    layer, _ = layers(matmul)
    layer.bias.requires_grad_()
    layer(tokens()).sum().backward()
    assert layer.bias.grad.tolist() == [21] * 72


def test_a_token_is_rounded_apart_from_the_others_and_a_timestep_not_at_all():
    (layer, plain), x = layers(matmul=True), tokens()
    louder = torch.cat([x[:1], 1e6 * x[1:2], 0 * x[2:]])
    assert torch.equal(layer(louder)[0], layer(x)[0]) and torch.equal(layer(louder)[2, 0], layer.bias)
    assert error(layer(louder)[1], plain(louder)[1]) < 0.04
    torch.testing.assert_close(layer(x[0]), plain(x[0]))
    assert not layer(x.index_fill(2, torch.tensor([3]), torch.inf)).isfinite().any()  # so fp16's overflow is noticed


def test_casting_and_moving_keep_the_weight_and_its_scales():
    layer, _ = layers()
    weight, values, scale = layer.weight, layer.weight.float(), layer.scale.clone()
    nn.Sequential(layer).to(torch.bfloat16).half().to("cpu", torch.float64)
    assert layer.weight is weight and weight.dtype == E4M3 and layer.bias.dtype == torch.float64
    assert torch.equal(weight.float(), values) and torch.equal(layer.scale, scale)
    layer.to("meta", torch.bfloat16)
    assert [(one.is_meta, one.dtype) for one in (layer.weight, layer.scale)] == [(True, E4M3), (True, torch.float32)]


@both_products
def test_the_weight_may_move_between_the_forward_and_the_backward_pass(matmul):
    (layer, _), x = layers(matmul), tokens().requires_grad_()
    expected, output, old = torch.autograd.grad(layer(x).sum(), x), layer(x), layer.weight.data
    layer.weight.data = old.clone()
    old.zero_()
    assert torch.equal(torch.autograd.grad(output.sum(), x)[0], expected[0])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@both_products
def test_nothing_but_the_weight_itself_is_saved_for_the_backward_pass(matmul, compiled):
    layer, saved = nn.Sequential(layers(matmul)[0], layers(matmul, 72, 32, bias=False)[0]), []
    run = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True) if compiled else layer
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
        got = both_ways(run, tokens(), torch.bfloat16)
    assert {one.data_ptr() for one in saved} == {one.data_ptr() for own in layer for one in (own.weight, own.scale)}
    torch.testing.assert_close(got, both_ways(layer, tokens(), torch.bfloat16))


@both_products
def test_its_products_are_counted_as_a_plain_layers(matmul):
    counts = []
    for layer in layers(matmul):
        layer(tokens())
        with FlopCounterMode(display=False) as counter:
            layer(tokens().requires_grad_()).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts == [2 * 2 * 21 * 40 * 72] * 2


def test_both_products_have_the_form_that_cublas_takes(monkeypatch):
    (layer, _), calls, product = layers(matmul=True), [], torch._scaled_mm
    layer(tokens())
    monkeypatch.setattr(torch, "_scaled_mm", lambda *two, **rest: calls.append((*two, rest)) or product(*two, **rest))
    both_ways(layer, tokens().transpose(0, 1))
    assert [(a.shape, b.shape) for a, b, _ in calls] == [((21, 48), (48, 80)), ((21, 80), (80, 48))]
    for a, b, rest in calls:
        assert a.dtype == b.dtype == E4M3 and a.is_contiguous() and b.T.is_contiguous()
        assert rest["scale_a"].item() == rest["scale_b"].item() == 1


def refuse(*_, **__):
    raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")


def halve(a, b, **_):
    return (a.float() @ b.float() / 2).bfloat16()


@pytest.mark.parametrize(("product", "reason"), [(refuse, "failed (CUBLAS_STATUS"), (halve, "plain one by 50%")])
def test_a_device_that_fails_the_trial_gets_one_warning_and_the_upcast_product(monkeypatch, product, reason):
    said, state = [], torch.manual_seed(0).get_state()
    monkeypatch.setattr(torch, "_scaled_mm", product)
    monkeypatch.setattr(fp8_products.log, "warning", said.append)
    assert not fp8_products.can_multiply(torch.device("cpu")) and torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(*(both_ways(layers(matmul)[0], tokens()) for matmul in (True, False)), rtol=0, atol=0)
    assert len(said) == 1 and reason in said[0]


def test_a_gpu_before_ada_is_not_tried(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    with collected_warnings() as warnings:
        assert not fp8_products.can_multiply(torch.device("cuda", 0))
    assert "compute capability 8.6" in warnings[0]


@pytest.mark.parametrize(("name", "share", "spared"), [("sd", 0.28, "time_emb_proj"), ("z-image", 0.98, "adaLN")])
def test_the_layers_are_named_without_weights(tmp_path, name, share, spared):
    model = Model(path=str(sizes.configs(name, tmp_path)), quantize="fp8")
    family = catalog.identify(model)
    with torch.device("meta"):
        denoiser = sizes.built(tmp_path, family.denoiser_folder)
    assert quantized_layers(denoiser, family, model) == []  # they train
    chosen = set(quantized_layers(denoiser.requires_grad_(False), family, model))
    assert sum(one.weight.numel() for one in chosen) / denoiser.num_parameters() == pytest.approx(share, abs=0.01)
    names = [name for name, one in denoiser.named_modules() if one in chosen]
    quantize(denoiser, family, model, torch.bfloat16)
    assert [name for name, one in denoiser.named_modules() if isinstance(one, Fp8Linear)] == names
    assert not any(spared in name for name in names)


def test_each_layer_is_freed_before_the_next_is_made_and_bitsandbytes_is_not_needed(tiny, monkeypatch):
    model = Model(path=str(tiny("flux")), method="lora")
    family, old, made = catalog.identify(model), [], Fp8Linear.__init__
    denoiser = trainable.load(family, model, torch.float32, 0).denoiser

    def making(self, layer, matmul):
        assert not any(one() is not None for one in old)
        old.append(weakref.ref(layer.weight))
        made(self, layer, matmul)

    monkeypatch.setattr(Fp8Linear, "__init__", making)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    quantize(denoiser, family, model.model_copy(update={"quantize": "fp8"}), torch.float32)
    assert len(old) > 10 and isinstance(denoiser.transformer_blocks[0].attn.to_q.base_layer, Fp8Linear)


def test_a_lora_trains_and_draws_close_to_the_whole_model(tiny, photos, tmp_path):
    job = job_of(tiny("flux"), photos, tmp_path / "whole", "model.method=lora", "train.steps=2", "train.batch_size=2")
    whole = train_here(job)
    fp8 = {"model.quantize": "fp8", "model.fp8_matmul": True, "train.precision": "bf16"}
    drawing = {"validation.prompts": ["a"], "validation.inference_steps": 1, "output": str(tmp_path / "fp8")}
    run = train_here(job.replace(fp8 | drawing))
    assert column(run, "loss") == pytest.approx(column(whole, "loss"), rel=0.02)
    assert column(run, "grad_norm") == pytest.approx(column(whole, "grad_norm"), rel=0.1)
    assert (tmp_path / "fp8/samples/step-00000002.png").exists() and not run.summary["warnings"]
