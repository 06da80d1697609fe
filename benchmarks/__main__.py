"""python -m benchmarks [CASE ...] prints a table of figures, and exits with 1 if one misses its target."""

import argparse
import gc
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.harness import rehearsing

CASES = (
    *("targets", "training", "caching", "decoding", "input_bound", "full_cpus", "start", "ceiling", "exchange"),
    *("curves", "diagnosis", "pools", "formats", "storage", "scale", "recovery", "endurance", "large", "leads"),
    *("limits", "hosts", "warm", "sharding", "checkpointing", "exporting", "compiling", "plan", "stages"),
    *("time_left", "video_decoding", "video_training"),
)
PARTS = (
    *(f"targets:{part}" for part in ("lora8", "lora1", "full8", "buckets", "sdxl", "flux")),
    *(f"large:{part}" for part in ("sdxl", "flux", "qwen-image")),
    *(f"pools:{part}" for part in ("scaling", "auto", "tune", "warm")),
    *(f"stages:{part}" for part in ("overlap", "kill", "auto")),
    *(f"hosts:{part}" for part in ("tars", "parquet")),
    *(f"video_decoding:{part}" for part in ("speed", "bytes", "memory")),
    *(f"ceiling:{part}" for part in ("sd", "flux")),
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES + PARTS)}; default: all")
    cases = parser.parse_args().cases or CASES
    if unknown := set(cases) - {*CASES, *PARTS}:
        parser.error(f"no case is called {min(unknown)}")
    os.environ |= {"DIFFUSERS_VERBOSITY": "error", "TRANSFORMERS_VERBOSITY": "error", "TQDM_DISABLE": "1"}
    if rehearsing():  # which is mostly imports, and a fifth of those is collecting
        gc.set_threshold(50_000)
    import torch

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"{os.cpu_count()} CPUs, {gpu}, torch {torch.__version__}")
    missed = False
    for name, *parts in (one.split(":") for one in cases):
        case = import_module(f"benchmarks.{name}")
        print(f"\n{case.__doc__}\n\n| Figure | Measured | Target |\n|---|---|---|", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            for figure in case.run(Path(scratch), *parts):
                print(figure, flush=True)
                missed |= figure.missed
    gc.freeze()  # or leaving takes seconds
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
