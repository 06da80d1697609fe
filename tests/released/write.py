"""Writes this folder's archive and JSON files with the code of a release. They are from commit 5d038a9.

    git worktree add --detach /tmp/release 5d038a9
    cp -r tests/released /tmp/release/tests/
    (cd /tmp/release && PYTHONPATH=$PWD python -m tests.released.write)
    cp /tmp/release/tests/released/*.{json,xz} tests/released/

`internals.py` must fit that release; the one that was committed with the fixtures does. Never run this on later code
to make a test pass: a failure means that users' runs, caches or scripts would break.
"""

import inspect
import io
import json
import os
import re
import shutil
import sys
import tarfile

import diffusers
import lmdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers
from PIL import Image

import orchestrator
from orchestrator.models import tensors
from orchestrator.models.family import Family
from tests.released import cases, interface, internals, stored
from tests.released.stored import ARCHIVE, HERE, ROOT

TIME = 1_700_000_000  # whole seconds survive any archive and any file system
SHAPES = [(24, 24), (40, 20), (20, 36)]
STAGES = """\
from orchestrator import Unusable


def wanted(id, caption):
    if "photo 5" in caption:
        raise Unusable("unwanted")
    return "row 2" not in caption


def numbered(caption, rng):
    return f"{rng.bit_generator.random_raw() % 10} {caption}"


def dimmed(image, rng, most):
    factor = 1 - most * (int(rng.bit_generator.random_raw()) % 8) / 8
    return image.point(lambda level: int(level * factor))
"""


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def png(seed, size=None):
    corners = np.random.default_rng(seed).integers(0, 256, (2, 2, 3), dtype=np.uint8)
    image = Image.fromarray(corners).resize(size or SHAPES[seed % 3], Image.Resampling.NEAREST)
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_data():
    data = ROOT / "data"
    for number in range(8):
        folder = data / "photos" / ("2_fox" if number < 2 else "plain")
        put(folder / f"{number}.png", png(number))
        put(folder / f"{number}.txt", f"photo {number}, a, b, c")
        put(data / f"squares/{number}.png", png(10 + number, (8, 8)))
    put(data / "photos/plain/broken.png", "no picture")
    put(data / "photos/plain/notes.md", "passed over")
    for number in range(6):
        put(data / f"pairs/{number}.png", png(21 + number))
        put(data / f"pairs/{number}.txt", f"pair {number}, a, b")
        put(data / f"hints/{number}.png", png(30 + number))
    with tarfile.open(data / "shard.tar", "w") as shard:
        for number in range(4):
            for suffix, content in (("png", png(40 + number)), ("txt", f"member {number}".encode())):
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))
    rows = pa.table({"image": [png(50 + n) for n in range(4)], "text": [f"row {n}" for n in range(4)]})
    pq.write_table(rows, data / "rows.parquet", row_group_size=2)
    rows = pa.table({"image": [png(60 + n) for n in range(3)], "text": [f"arrow {n}" for n in range(3)]})
    with pa.ipc.new_stream(data / "rows.arrow", rows.schema) as stream:
        stream.write_table(rows)
    put(data / "table.csv", "image,text\n" + "".join(f"pairs/{n}.png,line {n}\n" for n in range(3)))
    with lmdb.open(str(data / "database"), lock=False) as database, database.begin(write=True) as transaction:
        for number in range(3):
            transaction.put(f"image-{number}".encode(), png(70 + number))
            transaction.put(f"caption-{number}".encode(), f"value {number}".encode())
    put(ROOT / "stages.py", STAGES)
    for file in ROOT.rglob("*"):
        os.utime(file, (TIME, TIME))


def write_models():
    torch.manual_seed(0)
    small = {"layers_per_block": 1, "norm_num_groups": 2, "sample_size": 8}
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(4, 4),
        scaling_factor=2.0,
        **small,
    )
    letters = "abcdefghijklmnopqrstuvwxyz0123456789,"
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({token: at for at, token in enumerate(tokens)}, [], model_max_length=12)
    clip = transformers.CLIPTextConfig(
        vocab_size=len(tokens),
        max_position_embeddings=12,
        bos_token_id=len(tokens) - 2,
        eos_token_id=len(tokens) - 1,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    t5 = transformers.T5Config(vocab_size=len(tokens), d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    pipelines = {
        "sd": diffusers.StableDiffusionPipeline(
            unet=diffusers.UNet2DConditionModel(
                down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
                up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
                block_out_channels=(8, 8),
                cross_attention_dim=8,
                attention_head_dim=2,
                **small,
            ),
            vae=vae,
            text_encoder=transformers.CLIPTextModel(clip),
            tokenizer=tokenizer,
            scheduler=diffusers.DDIMScheduler(beta_schedule="scaled_linear", clip_sample=False, steps_offset=1),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        ),
        "pixart": diffusers.PixArtSigmaPipeline(
            transformer=diffusers.PixArtTransformer2DModel(
                sample_size=8,
                num_layers=3,
                num_attention_heads=2,
                attention_head_dim=4,
                cross_attention_dim=8,
                caption_channels=8,
            ),
            vae=vae,
            text_encoder=transformers.T5EncoderModel(t5),
            tokenizer=tokenizer,
            scheduler=diffusers.DDIMScheduler(),
        ),
        "ddpm": diffusers.DDPMPipeline(
            diffusers.UNet2DModel(
                down_block_types=("DownBlock2D",),
                up_block_types=("UpBlock2D",),
                mid_block_type=None,
                block_out_channels=(4,),
                dropout=0.1,
                **small,
            ),
            diffusers.DDPMScheduler(),
        ),
    }
    for name, pipeline in pipelines.items():
        for part in pipeline.components.values():
            for weight in part.parameters() if isinstance(part, torch.nn.Module) else ():
                weight.data = (weight.data * 64).round() / 64  # so that the archive is small
        pipeline.save_pretrained(ROOT / "models" / name)


def write_runs():
    """Each run is stopped, and then a whole one beside it fills the rest of their cache."""
    for name in cases.RUNS:
        if name in cases.STOPPED:
            run = internals.train_here(cases.job(name), stop_after=cases.STOPPED_AT - 2)  # steps are reported late
            assert run.saved_steps == [cases.STOPPED_AT], run.saved_steps
        internals.train_here(cases.job(name).replace({"output": f"{ROOT}/runs/new"}))
        shutil.rmtree(ROOT / "runs/new")
    for name, computed in cases.CONTROLLED.values():
        cases.controlled(name, computed)
        shutil.rmtree(ROOT / "runs/new")


def pack(folder):
    def neutral(member):
        member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", TIME
        return member

    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        for path in sorted(folder.iterdir()):
            archive.add(path, path.name, filter=neutral)


def write_archive():
    """Returns what the runs gave when they were resumed, and the keys of their files."""
    with stored.empty_root():
        write_data()
        write_models()
        write_runs()
        for name in cases.EXPORTS:
            cases.export(name, ROOT / "expected/exports" / name)
        pack(ROOT)

    with stored.unpacked():
        shutil.copytree(ROOT, kept := ROOT / "kept")
        runs = {name: orchestrator.train(cases.job(name)) for name in cases.STOPPED}
        for name in runs:
            for file in (ROOT / "runs" / name / f"checkpoints/step-{cases.STEPS:08d}").glob("*.safetensors"):
                if file.stem != "optimizer":
                    put(kept / "expected/resumed" / name / file.name, file.read_bytes())
        pack(kept)
        lora = runs["lora"]
        keys = {
            "summary": interface.keys_in(lora.summary),
            "metrics": list(lora.metrics[-1]),
            "skipped": list(lora.skipped[0]),
            "files": sorted(name for name in stored.stamps(ROOT / "runs/lora") if not name.startswith((".l", "logs"))),
            "inspect": list(json.loads(interface.command("inspect", ROOT / "data/squares", "--list").splitlines()[0])),
            "compare": list(orchestrator.compare(lora).rows[0]),
        }
        resumed = {name: cases.outcome(run) for name, run in runs.items()}
        return {"resumed": resumed, "pictures": cases.pictures(runs["full"], ROOT / "drawn")}, keys


def streams():
    with stored.unpacked():
        with cases.image_stream() as stream:
            cases.image_batches(stream, 2)
            images = {"state": stream.state_dict()}
        with cases.image_stream() as stream:
            stream.load_state_dict(images["state"])
            images |= {"batches": cases.image_batches(stream), "last_cursor": stream.state_dict()["cursor"]}
        with cases.record_stream() as stream:
            next(stream)
            records = {"state": stream.state_dict()}
        with cases.record_stream() as stream:
            stream.load_state_dict(records["state"])
            records["batches"] = list(stream)
        digest = {"python": sys.version_info[:2], "digest": cases.digest_of_a_filter()}
    return {"image_stream": images, "record_stream": records, "filter": digest}


def seeded():
    def afresh(case, *arguments):
        with stored.unpacked():
            return case(*arguments)

    return {
        "from_the_start": afresh(cases.from_the_start),
        "families": {name: afresh(cases.first_steps, name) for name in cases.FAMILIES},
        "controlled": {name: afresh(cases.controlled, *case) for name, case in cases.CONTROLLED.items()},
    }


def choices():
    """The words that each key of a job takes."""
    schema = orchestrator.Job.model_json_schema()

    def walk(node, key):
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        for name, inner in node.get("properties", {}).items():
            yield from walk(inner, f"{key}.{name}".lstrip("."))
        for inner in node.get("anyOf", ()):
            yield from walk(inner, key)
        words = [node["const"]] if "const" in node else node.get("enum") or node.get("items", {}).get("enum", ())
        yield from ((key, word) for word in words)

    found = {}
    for key, word in walk(schema, ""):
        found.setdefault(key, []).append(word)
    return found


def public_interface():
    own = [name for name, one in vars(tensors).items() if getattr(one, "__module__", None) == tensors.__name__]
    paths = [
        *(f"orchestrator:{name}" for name in orchestrator.__all__),
        *(f"orchestrator.models.tensors:{name}" for name in own),
        "orchestrator.models.family:Family",
        "orchestrator.models.families.pixart_control:PixArtControlNet",
        "orchestrator.models.families.pixart_control:PixArtControlNetPipeline",
        "orchestrator.cli:main",  # installed scripts import it
    ]
    found = {path: interface.resolve(path) for path in paths}
    classes = {path: interface.members(one) for path, one in found.items() if inspect.isclass(one)}
    del classes["orchestrator:Running"]["__init__"]  # only `start` makes one
    for name in ("model_config", "model_post_init"):  # pydantic's
        classes["orchestrator:Job"].pop(name, None)
    tuning = interface.members(internals.tuning_class())
    commands = re.findall(r"^  (\w+)", interface.command("--help").partition("Commands:")[2], re.MULTILINE)
    return {
        "exported": orchestrator.__all__,
        "functions": {path: interface.parameters(one) for path, one in found.items() if path not in classes},
        "classes": classes,
        "tuning": {name: tuning[name] for name in ("rate", "forecast", "overrides", "cpus_per_worker", "to_dict")},
        "family_defaults": {
            name: repr(one)
            for name, one in vars(Family).items()
            if not (name.startswith("_") or callable(one) or isinstance(one, property))
        },
        "commands": {name: interface.usage(name) for name in commands},
        "defaults": interface.job_defaults(),
        "choices": choices(),
    }


def as_json(value, indent=""):
    """Whatever fits on a line is on one."""
    if len(short := json.dumps(value)) <= 160 or not isinstance(value, dict | list):
        return short
    inner = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + as_json(one, inner) for one in value) + f"\n{indent}]"
    lines = (f"{inner}{json.dumps(key)}: {as_json(one, inner)}" for key, one in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def save(name, value):
    rounded = json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.7g}"))
    (HERE / f"{name}.json").write_text(as_json(rounded) + "\n")


def main():
    print("Writing with", orchestrator.__file__)
    with internals.private_ray():
        runs, keys = write_archive()
        save("stored", runs | streams())
    save("seeded", seeded())
    save("interface", public_interface() | {"keys": keys})


if __name__ == "__main__":
    main()
