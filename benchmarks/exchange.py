"""A full fine-tune on two hosts with a CPU worker each, over a rate-limited link, against one such worker."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import timed
from benchmarks.harness import Figure, apart, not_run
from orchestrator import Job
from orchestrator.telemetry.scaling import StepModel, exchanged_bytes
from testing import datasets_on_disk, models, network

SECONDS, MICRO = 20, 8


def run(scratch: Path) -> Iterator[Figure]:
    if not network.possible():
        not_run(network.NEEDS)
        return
    job = Job(
        model={"path": apart(models.stable_diffusion, scratch / "model", "small"), "method": "full"},
        data={"path": datasets_on_disk.folder(scratch / "data", datasets_on_disk.photographs(16, [(192, 192)]))},
        train={"batch_size": 2 * MICRO, "micro_batch_size": MICRO, "overlap": False},
        resources={"workers": 2, "gpus_per_worker": 0, "cpus_per_worker": 0.5},
        output=scratch / "run",
    ).replace({"data.resolution": 192})
    with network.two_nodes() as link:

        def measured(changes: dict[str, Any], warming: int = 6) -> tuple[float, float, dict]:
            """Images a second, the head's bytes a step, and the summary."""
            with timed.running(job.replace(changes)) as running:
                while running.progress.step < warming and running.status == "running":
                    time.sleep(0.1)
                step, sent = running.progress.step, link.sent()
                time.sleep(SECONDS)
                each = (link.sent() - sent) / (running.progress.step - step)
            return timed.rate(running.wait().metrics[step:]), each, running.run.summary

        alone, _, summary = measured({"resources.workers": 1})
        size, passes = summary["gradient_bytes"], MICRO / alone
        even = exchanged_bytes(size, 2) / passes * 8e-6  # the exchange then takes as long as the pass that it saves
        yield Figure(f"One worker, with {size / 1e6:.2f} MB of gradients", alone, "images/s")
        yield Figure("Two, on an unlimited link, over one", measured({})[0] / alone, "x")
        yield Figure("The model's link speed at which two equal one", even, "Mbit/s")
        link.limit(even / 2)
        yield Figure("Two at half that speed, over one", measured({})[0] / alone, "x", at_most=1)

        link.limit(even)
        plain, sent, _ = measured({})
        yield Figure("Two at that speed, over one", plain / alone, "x", 0.85, 1.15)
        yield Figure("There, a step", 2000 * MICRO / plain, "ms")
        yield Figure("There, a host's bytes a step over the gradients'", sent / size, "x", at_most=1.2)
        rate, halved, _ = measured({"train.compress_gradients": "bf16"})
        yield Figure("With bf16, the bytes over the plain exchange's", halved / sent, "x", at_most=0.55)
        yield Figure("With bf16, the speed over the plain exchange's", rate / plain, "x", at_least=1.1)
        rate, _, summary = measured({"train.overlap": "auto"}, warming=28)
        yield Figure(f"With overlap=auto, which chose {summary['exchange']}", rate / plain, "x", at_least=1.1)

        each = StepModel(passes, 0, 2 * MICRO / plain - passes).accumulation(2)
        larger = {"train.batch_size": 2 * each * MICRO}
        ratio = measured(larger, 4)[0] / measured(larger | {"resources.workers": 1}, 4)[0]
        yield Figure(f"With the {each} micro-batches each that the model asks for 1.8x, over one", ratio, "x")
