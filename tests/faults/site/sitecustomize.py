"""Loaded by every process of a fault test. It paces the steps, so that a fault lands mid-run, and injects faults.

Files in the folder SABOTAGE switch the faults on. `pace` there holds the seconds that each optimiser update sleeps, and
`steps` gets a line for each step of rank 0. `rank-N` holds the id of that rank's process.
"""

import gc
import os
import time
from pathlib import Path

from testing.patching import before, on_import

FOLDER = Path(os.environ["SABOTAGE"])
gc.set_threshold(50_000)  # as in the private Ray, whose processes import faster for it


def train_step(module):
    def pace(self, *_):
        if self.world.rank == 0:
            with (FOLDER / "steps").open("a") as file:
                print(self.world.size, file=file)
        time.sleep(float((FOLDER / "pace").read_text()))

    def sign(self, model, train, precision, world, placement):
        (FOLDER / f"rank-{world.rank}").write_text(str(os.getpid()))

    before(module.TrainStep, "__init__", sign)
    before(module.TrainStep, "update", pace)


def storage(module):
    def stall(self, _):
        if self.name == "optimizer.safetensors" and (FOLDER / "stall-checkpoint").exists():
            (FOLDER / "stalled").write_text(self.parent.name)
            time.sleep(3600)

    before(module.Location, "upload", stall)


def images(module):
    def decode(data, *_):
        if b"CRASH THE DECODER" in data:
            os.abort()
        if (FOLDER / "slow-decoder").exists():
            time.sleep(0.25)  # six a step, which keeps the job starved on a busy machine too
        if (FOLDER / "hung-decoder").exists():
            time.sleep(3600)

    before(module, "render", decode)
    before(module, "upright_size", lambda data: b"CRASH THE INDEX" in data and os.abort())


on_import(
    {
        "orchestrator.training.step": train_step,
        "orchestrator.storage.location": storage,
        "orchestrator.sources.images.decoding": images,
    }
)
