import json
import time

from testing.helpers import command
from tests.gpu.conftest import CUDA


def test_the_doctor_finds_the_fast_paths_working(record_property):
    began = time.monotonic()
    result = command("doctor", "--json", "--seconds", 280)  # the other checks share the CPUs
    record_property("seconds, beside the other checks", round(time.monotonic() - began))
    print(result.stdout)
    statuses = {check["name"]: check["status"] for check in json.loads(result.stdout)["checks"]}
    assert statuses["precision"] == "passed" and "failed" not in (statuses["quantize"], statuses["nccl"])
    fast = {statuses[name] for name in ("driver", "cuda_graphs", "compile", "pinned_copy")}
    assert fast == {"passed" if CUDA else "skipped"}
    assert result.returncode == ("failed" in statuses.values())
