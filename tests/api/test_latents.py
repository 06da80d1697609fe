"""`Stream.latents`, with the stream's stages in this process. tests/workflows/test_own_loop.py has it on Ray."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from orchestrator import Job, JobError, Stream
from orchestrator.cache.client import Cache
from orchestrator.cache.manager import CacheManager
from orchestrator.loading.local import local_stream
from orchestrator.models.family import Family
from testing import video_families
from testing.helpers import counting, picture, write, write_folder
from testing.in_process import train_here
from testing.pipelines import FAMILIES, stock, untracked
from testing.videos import encoded, moving_square
from tests.models.fixtures import least_sd  # noqa: F401

NOTHING = {"images": 0, "captions": 0}


@pytest.fixture(autouse=True)
def ranks(monkeypatch, tmp_path):
    """The session, without Ray. A test may set which of how many ranks it feeds."""
    ranks = SimpleNamespace(rank=0, size=1)

    def session(world, resources, stages, open_stream):
        stream, stack = open_stream.__self__, ExitStack()
        config = stream._config_for(ranks.size)
        cache = config.cache and Cache(config.cache, CacheManager(config.cache))
        micro_steps = local_stream(config, stream._cursor, ranks.rank, ranks.size, cache)
        actors = SimpleNamespace(cache=lambda: cache)
        return SimpleNamespace(
            micro_steps=micro_steps, actors=actors, loads=[], before_closing=stack.callback, close=stack.close
        )

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("orchestrator.api.stream.StreamSession", session)
    return ranks


@pytest.fixture
def job(least_sd, tmp_path):  # noqa: F811
    data = write_folder(tmp_path / "data", 8)
    return untracked(least_sd, data, tmp_path / "runs/run", "train.epochs=2", "data.resolution=16", "data.flip=true")


def assert_same(batches, others):
    assert [(one["id"], one["caption"]) for one in batches] == [(one["id"], one["caption"]) for one in others]
    for one, other in zip(batches, others, strict=True):
        tensors = [{name: value for name, value in own.items() if torch.is_tensor(value)} for own in (one, other)]
        torch.testing.assert_close(*tensors, atol=1e-5, rtol=1e-5)


def text_of(name, pipeline, captions):
    """What the pipeline's `encode_prompt` gives, under the stream's names."""
    if name == "sd":
        return {"text": pipeline.encode_prompt(captions, "cpu", 1, False)[0]}
    if name == "sdxl":
        text, _, pooled, _ = pipeline.encode_prompt(captions, do_classifier_free_guidance=False)
        return {"text": text, "pooled": pooled}
    if name == "flux":
        return dict(zip(("text", "pooled"), pipeline.encode_prompt(captions), strict=False))
    text, mask, *_ = pipeline.encode_prompt(captions, False, clean_caption=True, max_sequence_length=300)
    return {"text": text * mask[..., None], "mask": mask.bool()}


@pytest.mark.parametrize("name", ["sd", "sdxl", "flux", "pixart-sigma"])
def test_the_tensors_are_those_of_the_pipelines_own_encoders(tiny, tmp_path, monkeypatch, name):
    for number, caption in enumerate(("a red fox", "snow")):
        write(tmp_path / f"data/{number}.png", picture(number, (80, 64)))
        write(tmp_path / f"data/{number}.txt", caption)
    pipeline = stock(tiny(name))
    options, drawn, randn = {"resolution": 32, "max_aspect": 1}, [], torch.randn
    with monkeypatch.context() as patched:
        patched.setattr(torch, "randn", lambda *given, **named: drawn.append(randn(*given, **named)) or drawn[-1])
        (batch,) = Stream.latents(tiny(name), "data", batch_size=2, **options)
    (images,) = Stream.images("data", batch_size=2, **options)
    with torch.no_grad():
        posterior, config = pipeline.vae.encode(images["image"] / 127.5 - 1).latent_dist, pipeline.vae.config
        centre, spread = config.latents_mean or config.shift_factor or 0, config.latents_std or 1
        centre, spread = (torch.tensor(one).view(-1, 1, 1) for one in (centre, spread))
        latents = (posterior.mean + posterior.std * drawn[0] - centre) * config.scaling_factor / spread
        wanted = text_of(name, pipeline, batch["caption"]) | {"latents": latents, "weight": torch.ones(2)}
    if name == "sdxl":
        sizes = pipeline._get_add_time_ids((64, 80), (0, 4), (32, 32), torch.float32, batch["pooled"].shape[1])
        wanted["time_ids"] = sizes.expand(2, 6)
    assert batch.pop("id") == images["id"] and batch.pop("caption") == images["caption"]
    torch.testing.assert_close(batch, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [*FAMILIES, "ddpm"])
def test_every_family_gives_the_same_batches_from_the_cache_without_an_encoder(tiny, ddpm, tmp_path, name):
    write_folder(tmp_path / "data", 3)
    model, options = ddpm if name == "ddpm" else tiny(name), {"resolution": 32, "max_aspect": 1, "conditioning": "gray"}
    cold = Stream.latents(model, "data", batch_size=2, **options)
    batches = list(cold)
    assert sorted(len(one["latents"]) for one in batches) == [1, 2]
    assert cold.encoded == (NOTHING if name == "ddpm" else {"images": 3, "captions": 3})
    shape = batches[0]["latents"].shape[1:] if name.startswith("pixart") else (3, 32, 32)
    assert batches[0]["control"].shape[1:] == shape and ("text" in batches[0]) == (name != "ddpm")
    with counting(Family, "load_encoder") as loads:
        assert_same(list(warm := Stream.latents(model, "data", batch_size=2, **options)), batches)
    assert warm.encoded == NOTHING and not loads.called


def test_clips_come_as_pixels_and_as_latents_and_a_state_holds_to_their_settings(tmp_path):
    write(tmp_path / "data/clip.mp4", encoded(moving_square(17), qp="0"))
    for number in range(2):
        write(tmp_path / f"data/{number}.png", picture(number, (32, 32)))
    options = {"resolution": 32, "default_caption": "a"}
    stills, clip = sorted(stream := Stream.images("data", frames=17, **options), key=lambda one: one["image"].ndim)
    assert stills["image"].shape == (2, 3, 32, 32)
    assert (clip["image"][0].movedim(0, -1).float() - torch.from_numpy(moving_square(17))).abs().mean() < 6
    with pytest.raises(JobError, match="fps was None"):
        Stream.images("data", frames=17, fps=8, **options).load_state_dict(stream.state_dict())

    job = Job(model={"path": video_families.tiny("wan22-i2v", tmp_path / "wan")}, data={"path": "data", **options})
    next(stream := Stream.latents(job, epochs=2))
    (resumed := Stream.latents(job, epochs=2)).load_state_dict(json.loads(json.dumps(stream.state_dict())))
    assert_same(batches := list(stream), list(resumed))
    assert {one["latents"].shape for one in batches} == {(1, 4, 1, 8, 8), (1, 4, 5, 8, 8)}  # the run's micro-batches
    (batch, *_) = (one for one in batches if one["id"] == clip["id"])
    vae, pixels = stock(tmp_path / "wan").vae, clip["image"] / 127.5 - 1
    centre, spread = (torch.tensor(one).view(-1, 1, 1, 1) for one in (vae.config.latents_mean, vae.config.latents_std))
    for name, given in ("latents", pixels), ("condition", pixels * (torch.arange(17) == 0).view(-1, 1, 1)):
        wanted = (vae.encode(given).latent_dist.mean.detach() - centre) / spread
        torch.testing.assert_close(batch[name], wanted, atol=1e-4, rtol=1e-4)


def test_a_stream_and_a_run_of_one_job_draw_the_same_and_share_their_entries(job):
    batches = list(Stream.latents(job))
    run = train_here(job)
    assert (run.summary["images_encoded"], run.summary["captions_encoded"]) == (0, 0)
    trained = [name for line in run.metrics for name in line.get("samples", ())]
    assert [name for batch in batches for name in batch["id"]] == trained

    other = job.replace({"cache.path": "elsewhere", "output": "runs/other", "train.steps": 3, "validation.holdout": 2})
    trained = [name for line in train_here(other).metrics for name in line.get("samples", ())]
    stream = Stream.latents(other)
    assert [name for batch in stream for name in batch["id"]] == trained
    assert stream.encoded == NOTHING and stream.step == 6


def test_a_stream_that_is_closed_early_writes_its_entries_and_carries_on_with_any_ranks(job, ranks):
    whole = list(Stream.latents(job, cache=False))
    with Stream.latents(job) as stream:
        head = [next(stream), next(stream)]
    state = json.loads(json.dumps(stream.state_dict()))
    with Stream.latents(job) as again:
        assert_same([next(again), next(again)], head)
    assert again.encoded == NOTHING != stream.encoded
    ranks.size = 2
    for ranks.rank in range(2):
        (stream := Stream.latents(job)).load_state_dict(state)
        assert_same(list(stream), whole[2 + ranks.rank :: 2])


def test_each_draw_of_a_picture_samples_its_latents_anew(least_sd, tmp_path):  # noqa: F811
    batches = Stream.latents(least_sd, write_folder(tmp_path / "data", 1), batch_size=1, repeats=2, epochs=2)
    assert len({batch["latents"].sum().item() for batch in batches}) == 4


def test_the_loops_autocast_and_generator_and_the_encoders_leave_each_other_alone(job):
    plain, before = list(Stream.latents(job, cache=False)), torch.get_rng_state()
    with torch.autocast("cpu"):
        assert_same(list(Stream.latents(job)), plain)
    assert torch.equal(torch.get_rng_state(), before)
    with Stream.latents(job, dtype=torch.bfloat16) as stream:
        batch = next(stream)
    assert [batch[name].dtype for name in ("latents", "text", "weight")] == [torch.bfloat16] * 2 + [torch.float32]


def test_errors_are_plain(job, tmp_path):
    model, bare = job.model.path, write(tmp_path / "bare/a.png", picture(0)).parent
    for make, message in [
        (lambda: Stream.latents(model), "needs the data's path"),
        (lambda: Stream.latents(model, bare), "needs captions"),
        (lambda: Stream.latents(job, resolution=17), "must be a multiple"),
        (lambda: Stream.latents(job, resolutoin=16), "Did you mean data.resolution"),
        (lambda: Stream.latents(job, epochs=1, steps=1), "not both"),
        (lambda: Stream.latents(job, device="gpu"), "device is 'gpu'"),
        (lambda: Stream.latents(job, device="cuda:99"), "torch sees"),
        (lambda: Stream.latents(job, dtype="bf16"), "torch.bfloat16"),
        (lambda: Stream.latents(job.replace({"model.lora.text_encoder": True})), "frozen text encoders"),
        (lambda: Stream.images(bare, model=model), "call Stream.latents"),
        (lambda: Stream.latents(job).load_state_dict(Stream.latents(job, seed=1).state_dict()), "seed was 1"),
    ]:
        with pytest.raises(JobError, match=message):
            make()
