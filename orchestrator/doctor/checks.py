"""The list of checks, and what one of them answers.

A check is a function of the job, or of None. It returns what it found, or raises `Skipped` or `Failed`.
"""

from typing import Literal, NamedTuple

from orchestrator.first_use import COMPILE, GRAPHS, NCCL, PINNED
from orchestrator.text import printable


class Skipped(Exception):
    """The message gives the reason."""


class Failed(Exception):
    """The message names the cause and the remedy."""


class Result(NamedTuple):
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str

    def __str__(self) -> str:
        status = self.status.upper() if self.status == "failed" else self.status
        return f"{status:<8} {self.name:<14} {printable(self.detail)}"


class Check(NamedTuple):
    name: str
    function: str
    """As module:name, so that only the check's own process imports torch."""
    remedy: str
    """For a failure that the check did not explain itself."""
    may_be_slow: bool = False
    """Whether running out of time is no sign of trouble. Otherwise that is taken for a hang."""
    arguments: tuple[object, ...] = ()
    """Those after the job."""


_REINSTALL = "Install the package again, in a new environment."
_WITHOUT_P2P = f"Try NCCL_P2P_DISABLE=1 in the environment, or set {NCCL.override}."
MACHINE = (
    Check("versions", "orchestrator.doctor.machine:versions", _REINSTALL),
    Check("driver", "orchestrator.doctor.machine:driver", "Install a build of torch that fits the GPU and its driver."),
    Check("precision", "orchestrator.doctor.steps:precision", "Try train.precision=fp32, or reinstall the package."),
    Check("shared_memory", "orchestrator.doctor.machine:shared_memory", "Check that /dev/shm is mounted."),
    Check("disk", "orchestrator.doctor.machine:disk", "Check TMPDIR and HF_HOME."),
    Check("open_files", "orchestrator.doctor.machine:open_files", "Check 'ulimit -Hn'."),
    Check("cuda_graphs", "orchestrator.doctor.steps:cuda_graphs", f"Set {GRAPHS.override}."),
    Check("compile", "orchestrator.doctor.steps:compiled", f"Set {COMPILE.override}.", may_be_slow=True),
    Check("pinned_copy", "orchestrator.doctor.steps:pinned_copy", f"Set {PINNED.override}."),
    Check("quantize", "orchestrator.doctor.steps:quantize", "Set model.quantize=none."),
    Check("nccl", "orchestrator.doctor.nccl:nccl", _WITHOUT_P2P),
)
JOB = (
    Check("model", "orchestrator.doctor.job:model", "Check model.path.", may_be_slow=True),
    Check("data", "orchestrator.doctor.job:data", "'orchestrator inspect' reads all of it.", may_be_slow=True),
    Check("output", "orchestrator.doctor.job:output", "Choose another output.", may_be_slow=True),
)

# On a cluster, which comes in place of this machine.
CLUSTER = Check("cluster", "orchestrator.doctor.cluster:examine", "Check RAY_ADDRESS, the token and the head.")
TASK_SECONDS = 20  # for Ray to start a task, beyond the time of its checks
ON_EVERY_NODE = ("versions", "shared_memory", "disk", "open_files")
"""The machine's other checks run only where a worker could, and no job does."""
SHARE_IT = "Keep it in object storage, or on a file system that every node has mounted at the same path."
JOB_ON_NODES = (
    Check("node_model", "orchestrator.doctor.node:model", SHARE_IT, may_be_slow=True),
    Check("node_data", "orchestrator.doctor.node:data", SHARE_IT, may_be_slow=True),
)
SHARED = {
    "output": Check("shared_output", "orchestrator.doctor.sharing:shared", "Choose another output."),
    "cache.path": Check("shared_cache", "orchestrator.doctor.sharing:shared", "Choose another cache.path."),
}
COLLECTIVE = Check(
    "collective",
    "orchestrator.doctor.nccl:rank_in_cluster",
    "Open all ports between the nodes, or name their network's interface in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME.",
)
OF_THE_JOB = {"job", *(check.name for check in (*JOB, *JOB_ON_NODES, *SHARED.values()))}
