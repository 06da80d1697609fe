"""Writes docs/job.md from the schema. Run it with `make docs`."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from orchestrator import Job
from orchestrator.job.messages import fields

HEAD = """# Job reference

A job is a YAML file. Only `model.path` and `data.path` are required. Any key can be set on the command line:

```sh
orchestrator train jobs/demo.yaml train.steps=200 'data.resolution=[32,64]' 'data.default_caption=a photo'
```

Relative paths start at the current folder. An empty value restores the default. An unknown key is an error, which names
the key that was misspelt, or what takes the place of [another trainer's](migrating.md). A setting that would have
[no effect](#settings-without-effect) is refused or warned of, and sizes have [limits](limits.md).
`make docs` generates this page from the schema.
"""
TAIL = """
## Settings without effect

`train` and `inspect` name each setting that differs from its default and can have no effect. Where the run would train
on other data or weights than you named, the job is refused. A run that has a checkpoint is only warned, and carries on.

| Setting | Has no effect | Result |
|---|---|---|
| `data.control` | Unless `model.method` is `controlnet` | Refused |
| `data.regularization` | On every data set, or the only one | Refused |
| `data.subset`, `data.split` | With one file, unless named for the split; `subset` also with a pattern | Refused |
| `model.merge` | From scratch | Refused |
| `model.lora.init`, `targets`, `text_encoder` | Unless `model.method` is `lora` | Refused |
| `data.conditioning`, `validation.controls`, `model.controlnet_init` | Without a ControlNet | Refused |
| `data.references` | Unless the model edits | Refused |
| `data.mask`, or a `mask` stage | With a `train.loss` that does not take `mask` | Refused |
| `model.revision` | For a model that is not on the hub | A warning |
| `model.lora.rank`, `alpha`, `dropout`, and the other sizes | With another method, also by `auto` | A warning |
| `train.logit_mean`, `logit_std` | With uniform timesteps | A warning |
| `train.text_encoder_learning_rate` | Unless a text encoder trains | A warning |
| `train.lr_cycles`, `train.lr_floor` | Unless the schedule restarts, or falls | A warning |
| `model.clip_skip` | But for Stable Diffusion 1 and 2 | A warning |
| `model.caption_tokens` | But for Stable Diffusion 1 and 2, and SDXL | A warning |
| `train.huber_delta` | Unless `train.loss` is `huber` | A warning |
| `data.caption_lines` | In Parquet, Arrow, LMDB or a table | A warning |
| `data.caption_column` | In a folder without a metadata file or JSON captions | A warning |
| `model.int8_threshold`, `nf4_spared` | Without that kind of `model.quantize` | A warning |
| `model.expert`, `model.task` | Without two experts; for an image model | A warning |
| `model.guidance` | Unless the model is guidance-distilled | A warning |
| The captions' keys and stages, `model.encoder_precision`, `cache.max_gb` | For DDPM | A warning |
| `data.keep_tags`, `shuffle_variants` | Without `shuffle_tags` or `tag_dropout` | A warning |
| `data.mask_floor`, `missing_masks`, `reference_resolution` | Without masks, or references | A warning |
| `data.fps`, `clip_variants` | Without `data.frames`, for an image model | A warning |
| `train.max_micro_batch_size` | Without clips, or where [none are joined](video.md#uneven-cost) | A warning |
| `data.crop_variants` | With a centre crop | A warning |
| A key of `data` | Where each data set has its own value | A warning |
| `data.image_column`, `kohya_folders`, `skip_unreachable`, `window_mb` | In a format that ignores it | A warning |
| `train.betas`, `epsilon` | With Adafactor | A warning |
| `train.shard`, `overlap`, `compress_gradients`, `distributed_backend` | With one worker at most | A warning |
| `train.timeout_minutes` | With one worker at most | A warning |
| `validation.every`, `images`, `prompts`, `references`, `frames` | With nothing to validate or draw | A warning |
| `validation.lora_strength`, or a prompt's | Unless `model.method` is `lora` | Refused |
| `validation.negative_prompt`, or a prompt's | [Without guidance](validation.md#sample-pictures) | A warning |
| `validation.true_cfg_scale`, or a prompt's | Unless FLUX.1 or Qwen-Image can use it | A warning |
| `validation.clip_model` | Without `clip_text` or `clip_image` | A warning |
| `validation.guidance_scale`, or a prompt's | For DDPM, FLUX.1 schnell and the distilled FLUX.2 klein | A warning |
| `cache.path`, `write`, `max_gb` | With `cache.enabled=false` | A warning |
| `tracking.project` | Without `wandb` or `mlflow` | A warning |
| `accelerator_type` | For workers or encoders on CPU | A warning |

What depends on the cluster, such as `train.cuda_graphs` on CPU, is not reported, since one job is meant to run on any.
Nor is an interval that is longer than the run, since a run can be extended.
"""


def page() -> str:
    lines, section = [HEAD.rstrip()], None
    for key, field in fields(Job):
        if key.partition(".")[0] != section:
            section = key.partition(".")[0]
            lines += ["", f"## {section}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        default = json.dumps(field.default) if not field.is_required() and field.default is not None else None
        shown = "required" if field.is_required() else f"`{default.strip(chr(34)) or default}`" if default else "unset"
        meaning = " ".join((field.description or "").split())
        if get_origin(field.annotation) is Literal:
            meaning += f" One of {', '.join(f'`{choice}`' for choice in get_args(field.annotation))}."
        lines.append(f"| `{key}` | {shown} | {meaning} |")
    return "\n".join(lines) + "\n" + TAIL


if __name__ == "__main__":
    Path(__file__).with_name("job.md").write_text(page())
