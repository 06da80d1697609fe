"""Captions that are padded to a few lengths, against stock diffusers on each caption alone and without padding."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import diffusers
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from orchestrator.job import Model
from orchestrator.loading.encode import Encoder
from orchestrator.loading.micro_steps import CacheEntry
from orchestrator.models import catalog, tensors
from orchestrator.training.device_prefetcher import DevicePrefetcher
from orchestrator.training.inputs import InputEncoder, with_captions_cut
from orchestrator.training.transfer import Transfer
from testing.helpers import picture, write
from testing.inputs import CPU, inputs_of
from testing.pipelines import call, job_of, recorded, stock

PADDED = ["qwen-image", "z-image"]


def loaded(tiny, name):
    family = catalog.identify(Model(path=str(tiny(name))))
    return family, family.load("transformer", torch.float32).train()


def stock_prediction(name, denoiser, noisy, level, caption):
    """Of one sample, by diffusers' own pass and packing."""
    if name == "z-image":
        return -denoiser([noisy[:, None]], 1 - level[None], [caption], return_dict=False)[0][0][:, 0]
    pipeline, (channels, height, width) = diffusers.QwenImagePipeline, noisy.shape
    packed = pipeline._pack_latents(noisy[None], 1, channels, height, width)
    shapes = [[(1, height // 2, width // 2)]]
    tokens = denoiser(packed, caption[None], timestep=level[None], img_shapes=shapes, return_dict=False)[0]
    return pipeline._unpack_latents(tokens, height, width, 1)[0, :, 0]


def assert_as_stock(name, family, denoiser, lengths, size):
    """A length of 0 is a row of padding, whose weight is 0."""
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    noisy, target = draw(2, len(lengths), 4, *size)
    captions, levels = [draw(length, 16) for length in lengths], torch.linspace(0.2, 0.9, len(lengths))
    inputs = with_captions_cut(family, tensors.masked(captions, family.caption_tokens))
    weights = torch.tensor(lengths).clamp(max=1)
    ours = ((family.predict(denoiser, noisy, levels, inputs) - target).square().mean((1, 2, 3)) * weights).sum()
    theirs = sum(
        (stock_prediction(name, denoiser, noisy[row], levels[row], captions[row]) - target[row]).square().mean()
        for row in weights.nonzero()[:, 0]
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0)
    parameters = list(denoiser.parameters())
    got, expected = (torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in (ours, theirs))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("lengths", "size"),
    [
        ((1, 31, 32, 33), (6, 10)),
        ((63, 64), (8, 16)),
        ((65, 0, 7), (6, 22)),
        ((128, 127, 96), (2, 2)),
        ((129, 256), (16, 16)),
        ((257, 511, 512, 0), (10, 6)),
    ],
)
@pytest.mark.parametrize("name", PADDED)
def test_the_loss_and_every_gradient_are_those_without_padding(tiny, name, lengths, size):
    assert_as_stock(name, *loaded(tiny, name), lengths, size)


UNGUIDED = {
    "krea2": {"guidance_scale": 0},
    "qwen-image21": {"use_kv_cache": False},
    "flux3-klein": {"guidance_scale": 1},
    "chroma": {"guidance_scale": 1},
    "ernie-image": {"guidance_scale": 1},
}


@pytest.mark.parametrize("name", UNGUIDED)
def test_each_sample_of_a_batch_is_predicted_and_trained_as_its_caption_alone_in_the_pipeline(tiny, name):
    """FLUX.3 pads these to 80, 160 and 240 tokens. The last row is padding."""
    family, pipeline = catalog.identify(Model(path=str(tiny(name)))), stock(tiny(name))
    captions, denoiser, alone = ["a fox", "a big dog " * 8, "an owl " * 25], pipeline.transformer, []
    levels = torch.tensor([1, 0.5, 0.125, 1])
    for caption, level in zip(captions, levels, strict=False):
        with recorded(denoiser, "forward") as calls:
            call(pipeline, caption, height=16, width=24, num_inference_steps=1, output_type="latent", **UNGUIDED[name])
        given = calls[0][0] | {"timestep": calls[0][0]["timestep"] * level}
        alone.append(denoiser(**given)[0][:, -given["hidden_states"].shape[1] :])
    like = torch.empty(1, *family.latent_shape(16, 24))

    def shaped(tokens):
        if tokens.ndim == 4:
            return tokens
        return tensors.unpacked(tokens, like) if family.patch == 2 else tokens.mT.reshape(-1, *like.shape[1:])

    with torch.no_grad():
        encoded = family.encode_captions(family.load_encoder("text_encoder", torch.float32), captions, {})
    inputs = with_captions_cut(
        family, {key: torch.cat([one, torch.zeros_like(one[:1])]) for key, one in encoded.items()}
    )
    assert inputs["mask"].shape[1] < family.caption_tokens and len(set(inputs["mask"].sum(1).tolist())) == 4
    denoiser.enable_gradient_checkpointing()
    ours = family.predict(denoiser, shaped(given["hidden_states"]).expand(4, -1, -1, -1), levels, inputs)
    theirs, parameters = shaped(torch.cat(alone)), list(denoiser.parameters())
    torch.testing.assert_close(ours[:3], theirs, rtol=1e-5, atol=2e-6)
    assert ours.isfinite().all()
    with torch.no_grad():  # the captions alone make a difference
        alike = family.predict(denoiser, shaped(given["hidden_states"]).expand(4, -1, -1, -1), torch.ones(4), inputs)
    assert (alike[0] - alike[1]).abs().max() > 1e-3
    got, expected = (
        torch.autograd.grad(one[:3].square().mean(), parameters, materialize_grads=True) for one in (ours, theirs)
    )
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-6)
    denoiser.disable_gradient_checkpointing()
    assert denoiser(**given)[0][:, -alone[-1].shape[1] :].equal(alone[-1])  # diffusers' own pass is as it was


def test_the_transformer_of_qwen_images_editing_model_gives_them_too(tiny):
    family, denoiser = loaded(tiny, "qwen-image")
    editing = type(denoiser).from_config(denoiser.config, zero_cond_t=True)
    assert editing.zero_cond_t
    assert_as_stock("qwen-image", family, editing, (5, 70), (6, 10))


@pytest.mark.parametrize("name", PADDED)
def test_the_denoisers_hooks_run_and_its_blocks_are_checkpointed(tiny, name):
    (family, denoiser), called, recomputed = loaded(tiny, name), [], []
    blocks = [one for one in denoiser.modules() if type(one).__name__ in denoiser._repeated_blocks]
    for module in (denoiser, *blocks):
        module.register_forward_pre_hook(lambda module, _: called.append(module))

    def noting(block, *arguments):
        recomputed.append(block)
        return checkpoint(block, *arguments, use_reentrant=False)

    denoiser.enable_gradient_checkpointing(noting)
    family.predict(denoiser, torch.ones(1, 4, 4, 4), torch.ones(1), tensors.masked([torch.ones(3, 16)], 64))
    assert called == [denoiser, *blocks] and recomputed == blocks
    assert_as_stock(name, family, denoiser, (3, 40), (6, 10))


def test_a_pass_that_fails_leaves_the_denoiser_its_own(tiny):
    family, denoiser = loaded(tiny, "z-image")
    with pytest.raises(RuntimeError):
        family.predict(denoiser, torch.ones(1, 4, 4, 4), torch.ones(1), tensors.masked([torch.ones(3, 5)], 64))
    assert denoiser.forward.__func__ is type(denoiser).forward


def test_the_frequencies_that_a_graph_reads_outlive_any_number_of_other_sizes(tiny):
    (family, denoiser), read = loaded(tiny, "qwen-image"), []
    denoiser.transformer_blocks[0].register_forward_pre_hook(
        lambda _, arguments: read.append([StorageWeakRef(one.untyped_storage()) for one in arguments[4]])
    )
    inputs = tensors.masked([torch.ones(3, 16)], 64)
    predict = torch.no_grad()(partial(family.predict, denoiser, torch.ones(1, 4, 4, 4), torch.ones(1), inputs))
    predict()
    for width in range(3, 200):
        denoiser.pos_embed([[(1, 2, width)]], device=CPU, max_txt_seq_len=8)
    predict()
    assert read[0] == read[1] and not any(one.expired() for one in read[0])


@pytest.mark.parametrize(("longest", "length"), [(0, 64), (64, 64), (65, 128), (256, 256), (257, 512), (512, 512)])
def test_the_least_length_that_holds_the_longest_caption_is_taken(tiny, longest, length):
    family = catalog.identify(Model(path=str(tiny("z-image"))))
    cut = with_captions_cut(family, tensors.masked([torch.ones(0, 2), torch.ones(longest, 2)], 512))
    assert cut["text"].shape == (2, length, 2) and cut["mask"].sum(1).tolist() == [0, longest]
    family.caption_lengths = (32,)
    assert with_captions_cut(family, cut)["mask"].shape[1] == (length if longest else 32)


@pytest.mark.parametrize(("name", "length"), [("z-image", 128), ("pixart-sigma", 300), ("sana", 300)])
def test_the_inputs_are_the_same_whichever_captions_were_cached(tiny, tmp_path, monkeypatch, name, length):
    for number, caption in enumerate(["a fox", "fox " * 20]):
        write(tmp_path / f"data/{number}.png", picture(number, (16, 16)))
        write(tmp_path / f"data/{number}.txt", caption)
    job = job_of(tiny(name), tmp_path / "data", tmp_path / "run", "train.batch_size=3", "train.micro_batch_size=3")
    config, cold, expected = inputs_of(job)
    assert expected["text"].shape[1] == expected["mask"].shape[1] == length
    family, batch, spec = config.family, cold.batch, config.stream.encoders["text"]
    encoder = Encoder(family, ["fp32"], CPU, None)
    stored = {row: spec.pack(one) for row, one in encoder.rows("text", batch, cold.inputs).items()}
    assert all(len(spec.unpack(one)["mask"]) == family.caption_tokens for one in stored.values())
    fields = {"caption": batch.captions} | {key: cold.inputs[key].numpy() for key in ("image", "weights")}

    for cached in ({0}, {1}, set(stored)):
        entries = [
            CacheEntry(b"", stored[row]) if row in cached else one for row, one in enumerate(batch.entries["text"])
        ]
        micro_step = replace(cold, batch=replace(batch, fields=fields, entries={**batch.entries, "text": entries}))
        with closing(DevicePrefetcher([micro_step], family, job.train, Transfer(CPU))) as prefetcher:
            micro_step = next(prefetcher)
        if len(cached) == len(stored):  # the step's thread reads no mask
            assert micro_step.inputs["text.text"].shape[1] == length
            monkeypatch.setattr(torch.Tensor, "tolist", None)
        inputs = InputEncoder(encoder, torch.float32)(micro_step)
        torch.testing.assert_close(*({key: one[key] for key in ("text", "mask")} for one in (inputs, expected)))
