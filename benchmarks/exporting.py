"""The host memory that an export adds, against the same export of a denoiser that is loaded whole."""

import ctypes
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import diffusers
import torch

from benchmarks.harness import Figure, apart, one_thread_each
from orchestrator.job import Model
from orchestrator.models import catalog, outline, trainable
from orchestrator.models.io import precisions
from orchestrator.models.method import method_of
from orchestrator.training import state_dict
from testing import families

_SIZES = {"num_layers": 6, "num_single_layers": 12, "num_attention_heads": 8, "attention_head_dim": 128}


def _write_base(folder: Path) -> tuple[int, int]:
    """FLUX.1 at a third of its width and depth, stored in bf16. Returns its bytes in fp32, and its largest tensor's."""
    config = diffusers.FluxTransformer2DModel.load_config(families.tiny("flux", folder) / "transformer")
    transformer = diffusers.FluxTransformer2DModel.from_config(config | _SIZES | {"axes_dims_rope": (16, 56, 56)})
    sizes = [one.nbytes for one in transformer.parameters()]
    transformer.to(torch.bfloat16).save_pretrained(folder / "transformer")
    return sum(sizes), max(sizes)


def _peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _export(base: Path, kind: str, dtype: str | None, whole: bool) -> tuple[int, float]:
    """Bytes added at the peak, and seconds."""
    family = catalog.identify(model := Model(path=str(base), method=kind))
    built = trainable.load(family, model, torch.bfloat16, 0)
    step = mock.Mock(parameters=trainable.trainable_parameters(built), ema=None, gatherer=None, model=built)
    method, folder = method_of(family, model), base.with_name("export")
    method.export_dtype = precisions.DTYPES[dtype] if dtype else None
    folder.mkdir()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would be used again unseen
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before, began = _peak(), time.perf_counter()
    with mock.patch.object(outline, "has_own_loader", return_value=True) if whole else nullcontext():
        state_dict.export(step, lambda weights: method.export(weights, "merged", 32, folder))
    if method.export_dtype:
        precisions.convert(folder, method.export_dtype)
    figures = _peak() - before, time.perf_counter() - began
    shutil.rmtree(folder)
    return figures


def _measure(scratch: Path, kind: str, dtype: str | None, whole: bool) -> tuple[int, float]:
    catalog.quiet_libraries()
    _export(scratch / "small", kind, dtype, whole)  # so that imports do not count
    return _export(scratch / "base", kind, dtype, whole)


def run(scratch: Path) -> Iterator[Figure]:
    families.tiny("flux", scratch / "small")
    size, largest = apart(_write_base, scratch / "base")
    yield Figure("The denoiser, in fp32", size / 1e6, "MB")
    yield Figure("Its largest tensor", largest / 1e6, "MB")
    for title, kind, dtype, whole in (
        ("A merged LoRA, loaded whole", "lora", None, True),
        ("A merged LoRA", "lora", None, False),
        ("A merged LoRA in fp16", "lora", "fp16", False),
        ("A full fine-tune at the run's end, loaded whole", "full", None, True),
        ("A full fine-tune at the run's end", "full", None, False),
    ):
        with one_thread_each():
            peak, seconds = apart(_measure, scratch, kind, dtype, whole)
        yield Figure(f"{title}, peak memory added", peak / 1e6, "MB")
        yield Figure("the same, of the denoiser", peak / size, "", at_most=None if whole else 0.15)
        yield Figure("its time", seconds, "s")
