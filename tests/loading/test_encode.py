"""The frozen encoders in a worker and in the pool."""

import itertools
from dataclasses import replace

import pytest
import torch
from diffusers import StableDiffusionPipeline

from orchestrator import RunError
from orchestrator.api import caching
from orchestrator.cache.client import Cache
from orchestrator.cache.manager import CacheManager
from orchestrator.driver import prepare
from orchestrator.loading import encode
from orchestrator.loading.local import local_stream
from orchestrator.schedule import Cursor
from testing.pipelines import untracked
from tests.cache.runs import VARIED, encoded, segment_files


def test_an_overflowing_vae_is_never_cached_and_the_message_names_precision(train, least_sd, tmp_path):
    pipeline = StableDiffusionPipeline.from_pretrained(least_sd)
    pipeline.vae.encoder.conv_in.weight.data *= 3e5
    pipeline.save_pretrained(tmp_path / "loud")
    common = (f"model.path={tmp_path / 'loud'}", "train.precision=fp16")
    with pytest.raises(RunError, match=r"VAE .* not finite at fp16 precision. Set model.encoder_precision=fp32"):
        train(*common, "model.encoder_precision=fp16")
    assert segment_files(tmp_path, "latents") == []
    assert train(*common).summary["status"] == "finished"


def test_encoders_leave_the_device_once_misses_stop_and_after_sampling(train, monkeypatch):
    monkeypatch.setattr(encode, "_IDLE_MICRO_BATCHES", 3)
    resident, original = [], encode.Encoder.tick
    monkeypatch.setattr(encode.Encoder, "tick", lambda self: (original(self), resident.append(self.on_device)))
    train("train.epochs=3")
    assert resident[1] == ["text_encoder", "vae"] and resident[-1] == []
    resident.clear()
    train("validation.prompts=a", "validation.inference_steps=1", "validation.every=1")
    assert resident and not any(resident)


def fill_here(job, stop_after=None):
    """What `orchestrator cache` does, with the stream and the pool in this process."""
    job = job.replace({"cache.write": "always"})
    stream = prepare.with_encoding(prepare.prepare(job, prepare.output_of(job, False)), False).stream
    cache = Cache(stream.cache, CacheManager(stream.cache))
    encoder = encode.Encoder(stream.family, stream.precisions, torch.device("cpu"), cache)
    micro_steps = map(encoder.complete, local_stream(replace(stream, filling=True), Cursor(), cache=cache))
    return caching.drain(itertools.islice(micro_steps, stop_after), cache)


def test_filling_encodes_what_the_run_will_need_and_carries_on_where_it_stopped(train, least_sd, tmp_path):
    options = (*VARIED, "train.steps=9")
    job = untracked(least_sd, tmp_path / "data", tmp_path / "runs/later", *options)
    needed = encoded(train(*options, f"cache.path={tmp_path / 'another'}"))
    first, rest = fill_here(job, stop_after=3), fill_here(job)
    assert 0 < first["images_encoded"] < needed[0] == first["images_encoded"] + rest["images_encoded"]
    assert fill_here(job)["images_encoded"] == 0 and encoded(train(*options)) == (0, 0)
    assert fill_here(job.replace({"train.steps": 1, "data.resolution": 8}))["images_encoded"] == 8


def test_dropped_captions_become_the_pipelines_unconditional_input(train, least_sd, monkeypatch):
    from orchestrator.training.step import TrainStep

    texts, original = [], TrainStep.accumulate

    def watched(self, inputs, *more):
        texts.extend(inputs["text"][inputs["weights"] > 0])
        return original(self, inputs, *more)

    monkeypatch.setattr(TrainStep, "accumulate", watched)
    train("data.caption_dropout=0.25", "data.trigger_word=sks", "train.epochs=12")
    unconditional = StableDiffusionPipeline.from_pretrained(least_sd).encode_prompt("a", "cpu", 1, True)[1][0]
    dropped = sum(torch.allclose(text, unconditional, atol=1e-5) for text in texts)
    assert len(texts) == 96 and 12 <= dropped <= 36
