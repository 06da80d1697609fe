"""What torch.compile makes of the blocks, with cheap back ends. benchmarks/compiling.py does so with Inductor."""

import itertools

import pytest
import torch
from torch import nn

from orchestrator.first_use import FirstUse
from orchestrator.job import Model
from orchestrator.models import compiling, quantize
from orchestrator.models.blocks import blocks_in
from orchestrator.models.families.flux import Flux
from orchestrator.models.offload import Offload
from orchestrator.schedule import BucketKey
from orchestrator.training.inputs import latent_shape
from orchestrator.training.precision import Precision
from orchestrator.training.speedups import int8, precompiling
from orchestrator.training.speedups.block_kinds import kinds_of
from testing.inputs import CPU
from testing.pipelines import FAMILIES

_TALL = [(20, 28), (16, 36), (16, 32), (12, 40), (12, 48)]
ELEVEN = [BucketKey(*size) for size in [(24, 24), *_TALL, *map(reversed, _TALL)]]
"""The square one is first, where a height could be taken for a width."""


def in_bucket(step, inputs, bucket, caption=8):
    shape = (1, *latent_shape(step.model.family, bucket))
    text = {name: inputs[name][:, :1].repeat_interleave(caption, 1) for name in ("text", "mask") if name in inputs}
    return inputs | text | {"clean": torch.randn(shape), "noise": torch.randn(shape)}


def symbols_in(graph):
    values = (node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder"))
    return {str(one) for one in values if isinstance(one, torch.SymInt) and one.node.expr.free_symbols}


@pytest.mark.parametrize("name", FAMILIES)
def test_eleven_buckets_and_all_captions_trace_no_more_than_one(step_of, trace_with, tiny, name):
    (step, inputs), graphs = step_of(tiny(name)), trace_with("eager")
    blocks = blocks_in(step.model.denoiser)
    buckets = [BucketKey(2 * one.width, 2 * one.height, frames=5) for one in ELEVEN] if name == "wan-t2v" else ELEVEN
    step.compiled.compile_for(buckets)
    if name != "z-image":  # whose one class has three uses
        step.compiled.blocks.choose({type(block): block for block in blocks}.values())
    traced = []
    for bucket, caption in zip(buckets, itertools.cycle(step.model.family.caption_lengths[:2] or [8])):
        step.compiled.prepare(in_bucket(step, inputs, bucket, caption), lambda: None)
        traced.append(len(graphs))
    assert len(ELEVEN) == step.compiled.shapes == 11
    assert traced == [3 if name == "z-image" else len({type(block) for block in blocks})] * 11


def test_only_sizes_that_vary_are_symbols(step_of, trace_with, tiny):
    (step, inputs), graphs = step_of(tiny("pixart-alpha")), trace_with("eager")
    for buckets in (ELEVEN[:1], ELEVEN[:2]):
        step.compiled.compile_for(buckets)
        step.compiled.blocks.choose(blocks_in(step.model.denoiser)[-1:])
        step.compiled.prepare(in_bucket(step, inputs, buckets[-1]), lambda: None)
    assert [len(symbols_in(graph)) for graph in graphs] == [0, 1]  # the image's tokens, and not the caption's


def test_the_vae_traces_once_for_all_buckets(step_of, trace_with, sd):
    encoder, graphs = step_of(sd)[0].model.family.load_encoder("vae", torch.float32).encoder, trace_with("eager")
    compiled = compiling.Compiled("the VAE", 5e-3)
    traced = set()
    compiled.want(ELEVEN)
    for bucket in ELEVEN:
        pixels = torch.randn(1, 3, bucket.height, bucket.width)
        with torch.no_grad():
            compiled.verify(bucket, [encoder], lambda pixels=pixels: {"moments": encoder(pixels)}, FirstUse())
        traced.add(len(graphs))
    assert len(compiled.verified) == 11 and len(traced) == 1 and graphs


def test_hooks_stay_outside_and_checkpointing_traces_nothing_new(step_of, trace_with, tiny):
    (step, inputs), graphs, hooked = step_of(tiny("pixart-alpha")), trace_with("eager"), []
    block = blocks_in(step.model.denoiser)[-1]
    for register in (block.register_forward_pre_hook, block.register_forward_hook):
        register(lambda *_: hooked.append(torch.compiler.is_compiling()))
    step.compiled.compile_for([BucketKey(16, 16), BucketKey(20, 12)])
    step.compiled.blocks.choose([block])
    step.accumulate(inputs, 0)
    expected = step.flat_grads.clone()
    step.flat_grads.zero_()
    step.model.denoiser.enable_gradient_checkpointing()
    step.accumulate(inputs, 0)
    assert step.compiled.covers(inputs) and len(graphs) == 1 and hooked and not any(hooked)
    torch.testing.assert_close(step.flat_grads, expected)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Sequential(nn.Linear(64, 64))])
        self.gain = nn.Parameter(torch.randn(64))

    def forward(self, hidden_states, rotary):
        return self.layers[0](hidden_states) * self.gain + rotary


def test_the_child_traces_the_workers_graph_from_layouts_alone(trace_with):
    """The graph shows the class of a quantised weight, and the offset of an argument."""
    block, graphs = Shifted(), trace_with("eager")
    block.layers.requires_grad_(False)
    quantize.quantize(block, Flux, Model(path="unused", quantize="nf4"), torch.float32)
    block.to(CPU).register_forward_pre_hook(lambda *_: None)  # which cannot be pickled
    given = (torch.randn(1, 64, 5).transpose(1, 2), torch.randn(9, 64)[2:7])
    (kind,) = kinds_of([block], lambda: block(*given), lambda: None).values()
    description = precompiling.described(block, kind.arguments)
    assert block.gain.detach().numpy().tobytes() not in description
    order = precompiling.Order(Precision.choose("fp32", CPU), (), (True, False), 0)
    precompiling.compile_described(order, description)
    torch.compiler.reset()
    compiling.with_varying_sizes(block.forward, True, False)(*given)
    childs, workers = (graph.code for graph in graphs)
    assert childs == workers and "Params4bit" in workers


@pytest.mark.parametrize("kind", ["nf4", "int8", "fp8"])
def test_quantised_blocks_trace_whole_and_save_no_wide_weights(trace_with, kind):
    """They are offloaded too. Outside training, int8 takes the GPU's way, which picks out the outlying columns."""
    model, graphs, width = nn.Module(), trace_with("aot_eager"), 64
    torch.manual_seed(0)
    model.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(3))
    quantize.quantize(model.requires_grad_(False), Flux, Model(path="unused", quantize=kind), torch.float32)
    Offload(model.to(CPU).train(kind != "int8").blocks, CPU).keep(3)

    def outcome(tokens):
        given, saved = (3 * torch.arange(tokens * width).sin().view(1, tokens, width)), []
        given[0, 0, 0] = 10
        with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
            result = nn.Sequential(*model.blocks)(given.requires_grad_())
        assert saved and not [one for one in saved if one.numel() >= width**2 and one.element_size() > 1]
        return {"output": result, "gradient": torch.autograd.grad(result.square().sum(), given)[0]}

    forwards = {block: compiling.with_varying_sizes(block.forward, True, False) for block in model.blocks}
    for tokens in (5, 7):
        expected = outcome(tokens)
        with compiling.replacing(forwards | int8.forwards_in(model)):
            assert compiling.mismatch(expected, outcome(tokens), 1e-3, "compiled") is None
    assert len(graphs) == 1


@pytest.mark.parametrize("kind", ["nf4", "int8", "fp8"])
def test_a_quantised_lora_step_is_compiled(step_of, trace_with, tiny, kind):
    graphs = trace_with("eager")
    step, inputs = step_of(tiny("flux"), "model.method=lora", f"model.quantize={kind}", "train.compile=true")
    step.compiled.blocks.choose([step.model.denoiser.single_transformer_blocks[0]])
    step.compiled.compile_for([BucketKey(16, 16)])
    step.accumulate(inputs, 0)
    assert step.compiled.covers(inputs) and len(graphs) == 1


def test_clips_of_any_size_length_and_number_trace_a_few_times(step_of, trace_with, tiny):
    """Once for one row and once for more, each for stills, which have one timestep, and for clips."""
    (step, inputs), graphs = step_of(tiny("wan-5b"), "model.task=image_to_video", "data.frames=5"), trace_with("eager")
    buckets = [BucketKey(*size, frames=frames) for size in ((32, 32), (64, 16)) for frames in (5, 1, 13)]
    step.compiled.compile_for(buckets)
    step.compiled.blocks.choose(blocks_in(step.model.denoiser)[:1])
    for bucket, rows in zip(buckets * 2, [1] * 6 + [2, 4, 8] * 2, strict=True):
        own = in_bucket(step, inputs, bucket, 512)
        step.compiled.prepare({name: torch.cat([one] * rows) for name, one in own.items()}, lambda: None)
    assert step.compiled.shapes == 12 and len(graphs) == 4
    assert step.compiled.example["clean"].shape[::2] == (8, 4, 8)  # the largest
