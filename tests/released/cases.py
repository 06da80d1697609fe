"""What is run and what is noted of it: once by the release, in `write.py`, and again by the tests."""

import itertools
import random
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
from PIL import Image

import orchestrator
from orchestrator.models.family import Family
from tests.released import internals
from tests.released.stored import ROOT, cache_entries

STOPPED_AT, STEPS = 3, 8
FORMATS = ("photos", "shard.tar", "rows.parquet", "rows.arrow", "table.csv", "database")
_VARIED = {"crop": "random", "flip": True, "caption_dropout": 0.2, "shuffle_tags": True, "keep_tags": 1}
_MIXED = _VARIED | {"path": [f"{ROOT}/data/{name}" for name in FORMATS], "resolution": [8, 12], "window_samples": 16}
_PAIRED = {"path": f"{ROOT}/data/pairs", "control": f"{ROOT}/data/hints", "resolution": 8, "flip": True}
_STAGES = [
    {"filter": f"{ROOT}/stages.py:wanted", "version": "1"},
    {"caption": f"{ROOT}/stages.py:numbered", "variants": 2, "version": "1"},
    {"image": f"{ROOT}/stages.py:dimmed", "args": {"most": 0.5}, "variants": 2, "version": "1"},
]

RUNS = {
    "lora": {
        "model": {"path": f"{ROOT}/models/sd", "lora": {"rank": 2, "alpha": 1, "dropout": 0.1}},
        "data": _MIXED | {"stages": _STAGES},
        "train": {"batch_size": 6, "ema_decay": 0.9, "lr_schedule": "cosine", "warmup_steps": 2, "noise_offset": 0.1},
        "validation": {"holdout": 2},
    },
    "full": {
        "model": {"path": f"{ROOT}/models/ddpm"},
        "data": {"path": f"{ROOT}/data/squares", "flip": True},
        "train": {"min_snr_gamma": 5},
        "validation": {"images": 2, "inference_steps": 2},
    },
    # PixArt keeps a control image's latents in its image's cache entry. Stable Diffusion reads its pixels every time.
    "controlnet-pixart": {"model": {"path": f"{ROOT}/models/pixart", "method": "controlnet"}, "data": _PAIRED},
    "controlnet-sd": {"model": {"path": f"{ROOT}/models/sd", "method": "controlnet"}, "data": _PAIRED},
}
STOPPED = ("lora", "full", "controlnet-pixart")
"""The runs whose folders are stored. All have their cache stored, with every entry that their steps need."""
EXPORTS = {
    "lora-diffusers": ("lora", "diffusers", True),
    "lora-kohya": ("lora", "kohya", True),
    "lora-kohya-without-ema": ("lora", "kohya", False),
    "lora-merged": ("lora", "merged", True),
    "full-diffusers": ("full", "diffusers", True),
    "full-merged": ("full", "merged", True),
    "controlnet-diffusers": ("controlnet-pixart", "diffusers", True),
}
CONTROLLED = {
    "pixart-paired": ("controlnet-pixart", None),
    "pixart-computed": ("controlnet-pixart", "blur"),
    "sd-paired": ("controlnet-sd", None),
    "sd-computed": ("controlnet-sd", "gray"),
}
_STORED_MODELS = {"ddpm": "ddpm", "sd": "sd", "pixart-sigma": "pixart"}
FAMILIES = (*_STORED_MODELS, "sdxl", "pixart-alpha", "sd3", "flux", "flux2-klein", "qwen-image", "z-image", "sana")


def job(name, settings=None):
    settings = settings or RUNS[name]
    train = {"steps": STEPS, "batch_size": 4, "micro_batch_size": 2, "learning_rate": 1e-3, "seed": 7}
    fixed = {
        "train": train | {"precision": "fp32", "log_samples": True} | settings.get("train", {}),
        "cache": {"path": f"{ROOT}/caches/{name}", "write": "always"},
        "resources": {"workers": 1, "gpus_per_worker": 0, "cpus_per_worker": 1},
        "tracking": {"to": []},
        "output": f"{ROOT}/runs/{name}",
    }
    return orchestrator.Job.from_dict(settings | fixed)


def outcome(run):
    """All of a run's metrics and summary that does not depend on the clock."""
    columns = ("step", "epoch", "samples", "images", "loss", "grad_norm", "learning_rate", "validation_loss")
    counts = ("status", "steps", "samples", "skipped", "filtered", "restarts", "buckets", "captions_truncated")
    return {
        "metrics": [{key: line[key] for key in columns if key in line} for line in run.metrics],
        "summary": {key: run.summary[key] for key in (*counts, "images_encoded", "captions_encoded")},
        "skipped": [line["id"] for line in run.skipped],
    }


def corners(batch):
    """For each of (n, channels, height, width), the mean of each quarter. A crop or a flip changes them."""
    return torch.nn.functional.adaptive_avg_pool2d(batch.float().mean(1, keepdim=True), 2).flatten(1).tolist()


def pictures(run, folder):
    """The run's last grid, and a picture drawn afterwards."""
    with Image.open(run.sample(folder, count=1, seed=3)[0]) as drawn:
        return [
            np.array(one.convert("L").resize((4, 2), Image.Resampling.BOX), float).tolist()
            for one in (run.grid(), drawn)
        ]


def export(name, folder):
    run, format, ema = EXPORTS[name]
    orchestrator.Run(ROOT / "runs" / run).export(folder, format, ema=ema)


@contextmanager
def hooked(**hooks):
    """Each takes the place of a hook of whichever family is made, and gets the original as its first argument."""
    construct, patched = Family.__init__, set()

    def standing_in(hook, original):
        return lambda *arguments: hook(original, *arguments)

    def init(self, *arguments, **options):
        if (kind := type(self)) not in patched:
            patched.add(kind)
            for name, hook in hooks.items():
                stack.enter_context(mock.patch.object(kind, name, standing_in(hook, getattr(kind, name))))
        construct(self, *arguments, **options)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Family, "__init__", init))
        yield


def from_the_start():
    """The LoRA job in a new folder, with an empty cache."""
    changes = {"output": f"{ROOT}/runs/new", "cache.path": f"{ROOT}/caches/new"}
    found = outcome(internals.train_here(job("lora").replace(changes)))
    return found | {"cache": cache_entries(ROOT / "caches/new")}


def controlled(name, computed):
    """The first steps of a ControlNet job in a new folder, on the stored cache, and the control that they got."""
    controls = []

    def note(original, family, denoiser, controlnet, control):
        controls.append({"shape": list(control.shape), "corners": corners(control)})
        return original(family, denoiser, controlnet, control)

    changes = {"output": f"{ROOT}/runs/new", "train.steps": 2}
    if computed:
        changes |= {"data.control": None, "data.conditioning": computed}
    with hooked(controlled=note):
        run = internals.train_here(job(name).replace(changes))
    return outcome(run) | {"controls": controls}


def first_steps(name):
    """What a family is given in two steps. Its latents and predictions are replaced, so its weights do not count."""
    given, seen = [], {}

    def latents(original, family, encoded, noise):
        given.append({"latent_noise": None if noise is None else _ends(noise)})
        return torch.full_like(original(family, encoded, noise), 0.25)

    def predict(original, family, denoiser, noisy, timesteps, inputs):
        given[-1] |= {"shape": list(noisy.shape), "noisy": _ends(noisy), "timesteps": timesteps.tolist()}
        given[-1] |= {"frames": inputs["frames"].tolist()} if "frames" in inputs else {}
        seen["inputs"] = {key: inputs[key].ndim for key in ("text", "pooled", "mask", "frames") if key in inputs}
        seen["title"], seen["class"] = family.title, family.parts.index["_class_name"]
        assert all(hasattr(family.parts, one) for one in ("config", "has", "load", "class_of"))
        assert all(hasattr(family.files, one) for one in ("config", "load", "lacks_weights"))
        return 0 * original(family, denoiser, noisy, timesteps, inputs) + noisy / 2

    model = ROOT / "models" / _STORED_MODELS.get(name, name)
    if name not in _STORED_MODELS:
        internals.tiny_model(name, model)
    data = _VARIED | {"path": f"{ROOT}/data/pairs", "resolution": 16}
    settings = {"model": {"path": str(model)}, "data": data, "train": {"steps": 2, "noise_offset": 0.1}}
    with hooked(latents=latents, predict=predict):
        run = internals.train_here(job(name, settings))
    entries = {key.partition("/")[0]: own for key, own in cache_entries(ROOT / "caches" / name).items()}
    return seen | {
        "micro_batches": given,
        "metrics": [{key: line[key] for key in ("samples", "loss")} for line in run.metrics],
        "cache": entries,
    }


def _ends(batch):
    return batch.flatten(1)[:, [0, 1, -1]].tolist()


def image_stream(**changes):
    options = _MIXED | {"batch_size": 3, "steps": 24, "seed": 7, "cpus_per_worker": 1, "stages": _STAGES} | changes
    return orchestrator.Stream.images(options.pop("path"), **options)


def image_batches(stream, count=None):
    return [
        {
            "place": [stream.step, stream.epoch],
            "id": batch["id"],
            "caption": batch["caption"],
            "weight": batch["weight"].tolist(),
            "shape": list(batch["image"].shape),
            "corners": corners(batch["image"]),
        }
        for batch in itertools.islice(stream, count)
    ]


def record_stream():
    def decode(record):
        return [record.name, len(record.data), random.randrange(1000)]

    def collate(samples):
        return [*samples, random.randrange(1000)]

    options = {"batch_size": 3, "epochs": 2, "seed": 7, "cpus_per_worker": 1}
    return orchestrator.Stream(f"{ROOT}/data/squares", decode, collate, **options)


def digest_of_a_filter():
    """It is of the function's bytecode, and of the names of all that it uses, `Unusable` among them."""
    return image_stream(stages=[{"filter": f"{ROOT}/stages.py:wanted"}]).state_dict()["stream"]["filters"]
