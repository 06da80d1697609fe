"""The CPU time in which the command refuses or skips input past each limit, with 2 GB of address space."""

import io
import os
import resource
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Figure, apart
from testing import models
from testing.helpers import encoded, picture, write, write_folder

_CAPPED = ("sh", "-c", 'ulimit -v 2000000 && ulimit -t 20 && exec "$@"', "sh", sys.executable, "-m", "orchestrator")
_LONG = "x" * 65_537
_OVERRIDES = {
    "Brackets in an override": ("data.stages=" + "[" * 3000 + "]" * 3000, "100 deep"),
    "Dots in a key": ("a." * 3000 + "a=1", "100 deep"),
    "Repeats": ("data.repeats=1000000000", "100,000"),
    "Batch size": ("train.batch_size=1000000000", "1048576"),
    "Steps": (f"train.steps={10**30}", "less than or equal"),
    "Rank": ("model.lora.rank=1000000000", "16384"),
    "Holdout": ("validation.holdout=1000000000", "1048576"),
    "Resolution": ("data.resolution=100000", "8192"),
    "Resolutions": (f"data.resolution={[32] * 1025}", "1,024"),
    "Crop variants": ("data.crop_variants=1000000000", "1024"),
    "Shuffle variants": ("data.shuffle_variants=1000000000", "64"),
    "Images in a grid": ("validation.images=1000000000", "100000"),
    "Inference steps": ("validation.inference_steps=1000000000", "1000"),
    "Workers": ("resources.workers=1000000000", "has work for only"),
    "Prefetch": ("resources.prefetch=1000000000", "64"),
    "Caption prefix": (f"data.caption_prefix={_LONG}", "65,536"),
    "LoRAs to merge": (f"model.merge={['a'] * 1001}", "1,000"),
    "Targets": (f"model.lora.targets={['a'] * 10_001}", "10,000"),
    "A target's pattern": ("model.lora.targets=(.*)*x", "1 s"),
    "Stages": (f"data.stages={[{'filter': 'a:b'}] * 1001}", "1,000"),
    "Data sets": (f"data.path={['a'] * 20_001}", "20,000"),
    "Names in a pattern": ("data.path=data/{0..999999999}.tar", "1,000,000"),
    "Patterns with wildcards": ("data.path=data/{0..999999}*.png", "10,000"),
    "Folders in a pattern": ("data.path=data/" + "**/" * 25 + "none", "does not exist"),
}


def run(scratch: Path) -> Iterator[Figure]:
    model = apart(models.stable_diffusion, scratch / "model")
    head = f"model: {{path: {model}}}\ndata:\n  path: {write_folder(scratch / 'data', 3)}\n"
    for name, arguments, expected in _cases(scratch, head):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        ended = subprocess.run([*_CAPPED, *map(str, arguments)], cwd=scratch, capture_output=True, text=True)
        after, said = resource.getrusage(resource.RUSAGE_CHILDREN), ended.stdout + ended.stderr
        if ended.returncode not in (0, 2) or expected not in said:
            print(f"{name}: status {ended.returncode}, {said[-300:]}", file=sys.stderr)
            yield Figure(f"{name}: not refused", float("inf"), "s", at_most=5)
        else:
            yield Figure(name, sum(after[:2]) - sum(before[:2]), "s", at_most=5)


def _cases(scratch: Path, head: str) -> Iterator[tuple[str, list[object], str]]:
    """A name, the command's arguments, and what it must say."""
    job = write(scratch / "job.yaml", head)
    for name, (override, expected) in _OVERRIDES.items():
        yield name, ["train", job, override], expected
    grid = ["validation.prompts=a", "validation.images=100", "data.resolution=8192"]
    yield "Pixels in a grid", ["train", job, *grid], "2,000,000,000"
    micro_batch = ["train.batch_size=65536", "train.micro_batch_size=65536", "data.resolution=512"]
    yield "Pixels in a micro-batch", ["train", job, *micro_batch], "4,000,000,000"
    many = [f"data.path={['data'] * 200}", "data.repeats=100000"]
    yield "Repeated shards", ["inspect", job, *many], "5,000,000"
    window = [f"data.path={write_folder(scratch / 'more', 600)}", "data.repeats=100000", "data.window_samples=99999999"]
    yield "Draws in a window", ["inspect", job, *window], "50,000,000"

    stage = f"{head}  stages:\n  - filter: a:b\n    args:\n      a0: &a0 "
    nested = "".join(f"      a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
    for name, content, expected in (
        ("Nested aliases", f"{stage}[x]\n{nested}", "50,000"),
        ("Aliases of text", f"{stage}{_LONG}\n{nested}", "1 MB"),
        ("Brackets in a file", stage + "[" * 400_000, "100 deep"),
        ("Values in a file", stage + f"[{'1,' * 400_000}]", "50,000"),
    ):
        yield name, ["inspect", write(scratch / "large.yaml", content)], expected
    yield "Bytes of a job file", ["inspect", _huge(scratch / "large.yaml")], "1 MB"
    _huge(write(scratch / "large.safetensors", (1 << 31).to_bytes(8, "little") + b"{"))
    yield "A safetensors header", ["train", job, "model.merge=large.safetensors"], "not a safetensors file"

    image = encoded(picture(0))
    _huge(write(write_folder(scratch / "image", 3) / "000.png", image))
    yield "Bytes of an image", ["inspect", "image"], "1 GB"
    _huge(write_folder(scratch / "caption", 3) / "000.txt")
    yield "A caption file", ["inspect", "caption"], "65,536"
    with tarfile.open(scratch / "shard.tar", "w") as tar:
        for member, data in (("a.png", image), ("a.txt", _LONG.encode() * 100)):
            info = tarfile.TarInfo(member)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    yield "A caption in a tar", ["inspect", "shard.tar"], "65,536"
    _huge(write(write_folder(scratch / "line", 3) / "metadata.jsonl", '{"file_name": "000.png", "text": "'))
    yield "A line of a metadata file", ["inspect", "line"], "1,048,576"
    yield "A line of a table", ["inspect", _huge(write(scratch / "table.csv", "url,text\na.png,"))], "1,048,576"


def _huge(path: Path) -> Path:
    """Lengthened to 3 GB, with zeros that take no room on the disk."""
    os.truncate(path, 3 << 30)
    return path
