"""Writes the table of docs/memory.md with `plan`. Run it with `make docs`."""

import re
import tempfile
from pathlib import Path

import orchestrator
from testing import sizes

PAGE, JOBS = Path(__file__).with_name("memory.md"), Path(__file__).parent.parent / "jobs"
CARDS_GB = (12, 16, 24, 48, 80)
TITLES = {
    "sd": "Stable Diffusion 1.5",
    "sdxl": "SDXL",
    "pixart-alpha": "PixArt-α",
    "pixart-sigma": "PixArt-Σ",
    "sd3": "Stable Diffusion 3.5 Medium",
    "flux": "FLUX.1 dev",
    "flux2-klein": "FLUX.2 klein 4B",
    "qwen-image": "Qwen-Image",
    "z-image": "Z-Image",
    "sana": "Sana 1.6B",
    "krea2": "Krea 2",
    "qwen-image21": "Qwen-Image 2.1",
    "flux3-klein": "FLUX.3 klein",
    "chroma": "Chroma",
    "ernie-image": "ERNIE-Image",
    "wan-1.3b": "Wan 2.1 1.3B, 81 frames",
    "wan-14b": "Wan 2.1 14B, 33 frames",
    "wan-14b-i2v": "Wan 2.1 14B I2V, 33 frames",
    "wan22-a14b": "Wan 2.2 A14B, 33 frames",
    "wan22-a14b-i2v": "Wan 2.2 A14B I2V, 33 frames",
    "wan22-5b": "Wan 2.2 5B, 121 frames",
}
OTHER_JOBS = {"sd": "sd15", "wan-14b": "wan-14b-i2v", "wan22-a14b-i2v": "wan22-a14b"}
HEAD = f"| Predicted | {' | '.join(f'{gb} GB' for gb in CARDS_GB)} |\n|---|{'---|' * len(CARDS_GB)}\n"


def cell(job: orchestrator.Job, gb: int) -> str:
    job = orchestrator.Job.from_dict(job.to_dict(), orchestrator.plan(job, gb).overrides)
    plan = orchestrator.plan(job, gb)
    share, offloaded = plan.settings["gradient_checkpointing"], plan.settings["offloaded_blocks"]
    words = [f"batch {job.micro}", job.model.quantize.replace("none", "")]
    words += [f"recompute {share:.0%}" if share else "", f"offload {offloaded}" if offloaded else ""]
    return f"{', '.join(filter(None, words))}: {plan.gpu_gb['total']:.1f} GB" if plan.fits else "does not fit"


def row(name: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"model.path={sizes.configs(name, Path(folder))}", "model.quantize=none"]
        job = orchestrator.Job.load(JOBS / f"{OTHER_JOBS.get(name, name)}-lora.yaml", settings)
        return f"| {TITLES[name]} | {' | '.join(cell(job, gb) for gb in CARDS_GB)} |\n"


if __name__ == "__main__":
    table = HEAD + "".join(map(row, (*sizes.NAMES, *sizes.VIDEO_NAMES)))
    PAGE.write_text(re.sub(r"\| Predicted \|.*\n(\|.*\n)*", lambda _: table, PAGE.read_text()))
