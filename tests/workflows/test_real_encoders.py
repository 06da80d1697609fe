"""A small PixArt around a real VAE and a real T5, from a cold cache to an export, judged by stock diffusers.

With random encoders a latent means nothing, so only these tests can tell that training sees the pictures and captions.
"""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
import yaml
from diffusers import AutoencoderKL, DDIMScheduler, DiffusionPipeline, PixArtAlphaPipeline, PixArtTransformer2DModel
from PIL import Image, ImageColor, ImageDraw

from jobs.draw_shapes import COLOURS, CORNERS
from orchestrator import Job, Run
from orchestrator.cache import policy, segments
from orchestrator.cache.client import Cache
from orchestrator.cache.manager import CacheManager
from orchestrator.driver import prepare
from orchestrator.loading.local import local_stream
from orchestrator.schedule import Cursor
from testing import weights
from testing.helpers import command, write
from testing.in_process import train_here

SIDE = 64
SHAPES = ("circle", "square")
CAPTIONS = [f"{colour} {shape}" for colour in COLOURS for shape in SHAPES]
PROMPTS = [f"{colour} {shape}" for colour, shape in zip(COLOURS, itertools.cycle(SHAPES))]  # decoding is slow on CPU
PICTURES, BATCH = 2 * len(CAPTIONS), 10
TRAIN = {"steps": 300, "batch_size": BATCH, "micro_batch_size": BATCH}
TRAIN |= {"learning_rate": 3e-3, "lr_schedule": "linear", "warmup_steps": 10}


def write_shapes(folder):
    """Two pictures for each caption. All are off centre, so that a mirrored or misplaced latent shows."""
    generator = random.Random(0)
    for number in range(PICTURES):
        caption = CAPTIONS[number // 2]
        colour, shape = caption.split()
        circle = (SIDE / 2 + (4 if number % 2 else -4), SIDE / 2 + generator.uniform(-4, 4), generator.uniform(24, 27))
        image = Image.new("RGB", (SIDE, SIDE), "white")
        ImageDraw.Draw(image).regular_polygon(circle, CORNERS[shape], generator.uniform(0, 360), fill=COLOURS[colour])
        write(folder / f"{number:03d}.png", image)
        write(folder / f"{number:03d}.txt", caption)
    return folder


def write_model(folder, seed=0):
    vae, t5 = weights.folder_of(weights.VAE), weights.folder_of(weights.T5)
    torch.manual_seed(seed)
    transformer = PixArtTransformer2DModel(
        sample_size=SIDE // 8,
        num_layers=4,
        num_attention_heads=2,
        attention_head_dim=32,
        cross_attention_dim=64,
        caption_channels=512,
    )
    # α pads captions to 120 tokens and Σ to 300, and they are most of a step's work at this size.
    PixArtAlphaPipeline(
        tokenizer=transformers.AutoTokenizer.from_pretrained(t5),
        text_encoder=transformers.T5EncoderModel.from_pretrained(t5),
        vae=AutoencoderKL.from_pretrained(vae),
        transformer=transformer,
        # A model that predicts the noise still misses some colours after this many steps.
        scheduler=DDIMScheduler(prediction_type="v_prediction", clip_sample=False, timestep_spacing="trailing"),
    ).save_pretrained(folder)
    return folder


def stock_pipeline(folder):
    pipeline = DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("pixart"))


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="module")
def run(base, shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    job = {"model": {"path": str(base), "method": "full"}, "data": {"path": str(shapes)}, "train": TRAIN}
    file = write(folder / "job.yaml", yaml.safe_dump(job))
    if not torch.cuda.is_available():  # the walks take these steps through Ray
        return train_here(Job.load(file, [f"output={folder / 'run'}"]))
    result = command("train", file, f"output={folder / 'run'}", timeout=1200)
    assert result.returncode == 0, result.stdout + result.stderr
    return Run(folder / "run")


@pytest.fixture(scope="module")
def untrained(base):
    return stock_pipeline(base)


@pytest.fixture(scope="module")
def cached(run):
    """For each picture's name, the entries that another run of the job would find on disk. Nothing here can encode."""
    config = prepare.prepare(run.job, prepare.output_of(run.job, fresh=False), resume=False)
    stream = prepare.with_encoding(config, torch.cuda.is_available()).stream
    manager, found = CacheManager(stream.cache), {}
    batches = (
        micro_step.batch
        for micro_step in local_stream(stream, Cursor(), cache=Cache(stream.cache, manager))
        if micro_step.batch
    )
    for batch in itertools.islice(batches, PICTURES // BATCH):
        for row, name in enumerate(batch.ids):
            entries = {kind: own[row].data for kind, own in batch.entries.items()}
            assert all(entries.values()), f"the cache lacks an entry for {name}"
            latents, text = (stream.encoders[kind].unpack(entries[kind]) for kind in ("latents", "text"))
            found[name] = latents | text
    assert len(found) == PICTURES
    return found


def psnr(one, other):
    """In decibels."""
    return 10 * np.log10(255**2 / np.square(np.asarray(one, float) - np.asarray(other, float)).mean())


def colour_shares(pipeline):
    """For each caption, the share of its picture's middle that has its colour. Every shape covers the middle."""
    # All start from one noise, so only the caption can make them differ.
    noise = torch.randn(1, 4, SIDE // 8, SIDE // 8, generator=torch.Generator().manual_seed(0))
    options = {"num_inference_steps": 8, "guidance_scale": 1, "use_resolution_binning": False, "clean_caption": False}
    drawn = pipeline(PROMPTS, latents=noise.repeat(len(PROMPTS), 1, 1, 1), **options).images
    shares = {}
    for prompt, image in zip(PROMPTS, drawn, strict=True):
        middle = np.asarray(image, float)[SIDE * 3 // 8 : SIDE * 5 // 8, SIDE * 3 // 8 : SIDE * 5 // 8]
        distances = np.linalg.norm(middle - ImageColor.getrgb(COLOURS[prompt.split()[0]]), axis=-1)
        shares[prompt] = (distances < 54).mean()  # the nearest two colours are 109 levels apart
    return shares


def test_each_picture_and_caption_is_encoded_once(run):
    summary = run.summary
    assert (summary["status"], summary["samples"]) == ("finished", TRAIN["steps"] * BATCH)
    assert (summary["images_encoded"], summary["captions_encoded"]) == (PICTURES, len(CAPTIONS))
    stored = Counter()
    for segment in segments.listed(policy.folder_of(run.job)):
        stored[segment.namespace.partition("/")[0]] += segment.entries
    assert stored == {"latents": PICTURES, "text": len(CAPTIONS)}
    if torch.cuda.is_available():
        assert summary["graphed_share"] > 0.95, summary["eager_reason"]


@torch.no_grad()
def test_a_cached_latent_decodes_to_its_own_picture_and_no_other(cached, shapes, untrained):
    pictures = {name: np.asarray(Image.open(shapes / name)) for name in cached}
    vae, generator = untrained.vae, torch.Generator().manual_seed(0)
    for name, entry in cached.items():
        mean, deviation = entry["moments"].float().chunk(2)
        latent = mean + deviation * torch.randn(mean.shape, generator=generator)  # as training draws it
        [decoded] = untrained.image_processor.postprocess(vae.decode(latent[None] / vae.config.scaling_factor).sample)
        scores = {other: psnr(decoded, picture) for other, picture in pictures.items()}
        assert scores.pop(name) > 24, name
        assert max(scores.values()) < 20, name


@torch.no_grad()
def test_a_cached_caption_is_what_the_stock_pipeline_encodes(cached, shapes, untrained):
    texts, masks, *_ = untrained.encode_prompt(CAPTIONS, do_classifier_free_guidance=False)
    texts = texts * masks[..., None]  # the cache keeps no padding, which the transformer ignores
    for name, entry in cached.items():
        own = CAPTIONS.index((shapes / name).with_suffix(".txt").read_text())
        assert torch.equal(entry["mask"], masks[own].bool())
        errors = ((entry["text"].float() - texts).norm(dim=(1, 2)) / texts[own].norm()).tolist()
        assert errors.pop(own) < (0.05 if entry["text"].dtype == torch.bfloat16 else 1e-4), name
        assert min(errors) > 0.2, name


def test_the_export_draws_the_colour_asked_for_and_the_untrained_model_does_not(run, untrained):
    after, before = colour_shares(stock_pipeline(f"{run.path}/model")), colour_shares(untrained)
    assert min(after.values()) > 0.75, after
    assert max(before.values()) < 0.25, before
