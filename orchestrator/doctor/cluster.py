"""The checks of a cluster, in three rounds of tasks: each node's versions, its checks, and a collective.

A task is tied to its node and asks for no CPU, so it starts on a busy node and the autoscaler adds none for it. It asks
for a node's GPUs only where all are free.
"""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.cluster.capacity import ClusterSnapshot, Nodes, this_node, unreachable_nodes
from orchestrator.cluster.connection import connected
from orchestrator.doctor import checks, findings, sharing
from orchestrator.doctor.checks import Check, Result
from orchestrator.doctor.node import Facts, facts, run_checks, versions
from orchestrator.driver import prepare
from orchestrator.errors import JobError, RunError
from orchestrator.first_use import NCCL
from orchestrator.job import Job
from orchestrator.lazy import ray
from orchestrator.storage.credentials import Credentials
from orchestrator.text import count

_RELEASE_SECONDS = 5
_BUSY = "It is in use, and the check would disturb that."


class Node(NamedTuple):
    id: str
    name: str
    address: str
    has: Nodes
    is_idle: bool
    """Whether no job holds any of its GPUs, or without GPUs any of its CPUs."""


def examine(job: Job | None, seconds: float, file: Path) -> str:
    """Writes each result as it comes, so that none is lost if the head stops answering."""
    with connected(), file.open("a", buffering=1) as lines:
        for result in Examination(job, seconds).results():
            print(json.dumps(result), file=lines)
        return f"Ray answers at {ray.get_runtime_context().gcs_address}."


def live_nodes() -> list[Node]:
    snapshot, nodes = ClusterSnapshot.take(), list[Node]()
    for one in sorted(ray.nodes(), key=lambda one: one["NodeManagerAddress"]):
        if has := snapshot.totals.get(node_id := one["NodeID"]):
            address, free = one["NodeManagerAddress"], snapshot.free.get(node_id, {})
            name = f"{one['NodeManagerHostname']} ({address})"
            name += f" {node_id[:8]}" if any(other.name == name for other in nodes) else ""
            is_idle = free.get("GPU", 0) >= has.gpus if has.gpus else free.get("CPU", 0) >= has.cpus
            nodes.append(Node(node_id, name, address, has, is_idle and snapshot.keeps(node_id)))
    return nodes


def _as_they_are_now(nodes: Sequence[Node]) -> list[Node]:
    """A job may have begun since. But for a moment, Ray also shows the GPUs of the last round as taken."""
    deadline, was_idle = time.monotonic() + _RELEASE_SECONDS, {node.id: node.is_idle for node in nodes}
    while True:
        now = [node for node in live_nodes() if node.id in was_idle]
        if all(node.is_idle or not was_idle[node.id] for node in now) or time.monotonic() > deadline:
            return now
        time.sleep(0.2)


def trains_on(nodes: Sequence[Node], job: Job | None) -> tuple[list[Node], bool]:
    """The nodes that could get a worker, and whether that would use their GPUs."""
    kind, on_cpu = (job.resources.accelerator_type, job.resources.gpus_per_worker == 0) if job else (None, False)
    with_gpus = [node for node in nodes if node.has.gpus and kind in (None, node.has.accelerator) and not on_cpu]
    if job and not on_cpu and (kind or job.resources.gpus_per_worker != "auto"):  # it would wait for such a node
        return with_gpus, bool(with_gpus)
    return with_gpus or [node for node in nodes if node.has.cpus], bool(with_gpus)


class Examination:
    def __init__(self, job: Job | None, seconds: float) -> None:
        self._job, self._seconds, self._credentials = job, seconds, Credentials.of_this_process()

    def results(self) -> Iterator[Result]:
        nodes, silent = live_nodes(), unreachable_nodes()
        answers = self._ask({node: () for node in nodes if node.id not in silent}, facts, self._seconds)
        found = {node: answer for node, answer in answers.items() if isinstance(answer, Facts)}
        yield self._presence(nodes, answers)
        if found:
            yield findings.same_versions(versions(), {node.name: one.versions for node, one in found.items()})
            yield from self._checks(found)
            yield self._collective(found)

    def _presence(self, nodes: Sequence[Node], answers: Mapping[Node, Facts | str]) -> Result:
        dead = "Ray counts it as alive, but it cannot be reached. Restart Ray there, or open the firewall."
        by_node = {node.name: answers.get(node, dead) for node in nodes}
        if problems := {name: Result("", "failed", one) for name, one in by_node.items() if isinstance(one, str)}:
            return findings.merged("nodes", problems)
        cpus, gpus = sum(node.has.cpus for node in nodes), sum(node.has.gpus for node in nodes)
        resources = f"{count(int(cpus), 'CPU')} and {count(int(gpus), 'GPU')}"
        return Result(
            "nodes", "passed", f"{count(len(nodes), 'node')}, with {resources}: {findings.named([*by_node])}."
        )

    def _checks(self, found: Mapping[Node, Facts]) -> Iterator[Result]:
        places, on_gpus = trains_on(nodes := list(found), self._job)
        light = [check for check in checks.MACHINE if check.name in checks.ON_EVERY_NODE]
        steps = [check for check in checks.MACHINE if check not in light and check.name != "nccl"]
        light = [check._replace(arguments=(True,)) if check.name == "shared_memory" else check for check in light]
        tried = [node for node in places if node.is_idle]
        with ExitStack() as stack:
            job, of_job, left_out = self._job_checks(stack)
            by_check = self._run({node: [*light, *steps * (node in tried), *of_job] for node in nodes}, job, on_gpus)
        for node in places:
            if not node.is_idle:
                for check in steps:
                    by_check[check.name][node.name] = Result(check.name, "skipped", _BUSY)
            if on_gpus and found[node].driver is None and by_check["driver"][node.name].status == "skipped":
                missing = "Ray counts a GPU there, but NVIDIA's driver shows none. Install the driver, give the "
                missing += "container the GPUs, or start the node with --num-gpus=0."
                by_check["driver"][node.name] = Result("driver", "failed", missing)
        own = next((node.name for node in nodes if node.id == this_node()), "")
        for check in checks.JOB_ON_NODES:
            by_check[check.name] = findings.like(own, by_check[check.name], checks.SHARE_IT)
        unplaced = {"": Result("", "skipped", "No node that could get a worker is up.")}
        for check in (*light, *steps, *of_job):
            yield findings.merged(check.name, by_check[check.name] or unplaced)
        yield from left_out

    def _job_checks(self, stack: ExitStack) -> tuple[Job | None, list[Check], list[Result]]:
        """The job as the nodes get it, its checks there, and those that a failure on this machine rules out."""
        if (job := self._job) is None:
            return None, [], []
        wanted, left_out = list[Check](), list[Result]()
        try:
            # Its paths are absolute once it is resolved. A run sends the nodes its stages' code, so they need no file.
            job = prepare.identify(job)[0].replace({"data.stages": []})
            wanted += checks.JOB_ON_NODES
        except (JobError, RunError):
            left_out += [Result(one.name, "skipped", "The model's check failed.") for one in checks.JOB_ON_NODES]
        for key, place in sharing.places(job).items():
            check = checks.SHARED[key]
            try:
                wanted.append(check._replace(arguments=(key, place, stack.enter_context(sharing.marked(place)))))
            except (OSError, RunError) as error:
                left_out.append(Result(check.name, "failed", f"Cannot write to {place}: {error}. {check.remedy}"))
        return job, wanted, left_out

    def _collective(self, found: Mapping[Node, Facts]) -> Result:
        job, check = self._job, checks.COLLECTIVE
        places, on_gpus = trains_on(_as_they_are_now(list(found)), job)
        known = {node.id: one for node, one in found.items()}
        shares = bool(job and job.resources.gpus_per_worker not in ("auto", 1))
        wants_nccl = on_gpus and not shares and not (job and job.train.distributed_backend == NCCL.off)
        nccl = wants_nccl and all(node.is_idle for node in places)
        ranks = [(node, gpu) for node in places for gpu in range(int(node.has.gpus) if nccl else 1)]
        if len(ranks) < 2:
            return Result(
                check.name, "skipped", "It needs two GPUs that are free, or two nodes that could get a worker."
            )
        if len({node.address for node in places}) > 1:
            wrong = "GLOO_SOCKET_IFNAME is {}, which other hosts cannot reach. Unset it, and start Ray there again."
            hidden = {node.name: name for node in places if (name := known[node.id].loopback)}
            if hidden:
                failures = {node: Result("", "failed", wrong.format(name)) for node, name in hidden.items()}
                return findings.merged(check.name, failures)

        backend, meeting = "nccl" if nccl else "gloo", (places[0].address, known[places[0].id].port)
        wanted = defaultdict[Node, list[Check]](list)
        for rank, (node, gpu) in enumerate(ranks):
            arguments = (backend, meeting, rank, len(ranks), gpu, self._seconds / 2)
            wanted[node].append(check._replace(name=f"{check.name}-{rank}", arguments=arguments))
        by_rank = self._run(wanted, job, nccl)
        failures = {node: one for rank in by_rank.values() for node, one in rank.items() if one.status != "passed"}
        if failures:
            return findings.merged(check.name, failures)
        (speed,) = by_rank[f"{check.name}-0"].values()
        who = f"{len(ranks)} ranks on {count(len(places), 'node')}"
        untried = " NCCL was not tried, since GPUs are in use." if wants_nccl and not nccl else ""
        return Result(check.name, "passed", f"{who} sum their gradients with {backend}, at {speed.detail}.{untried}")

    def _run(
        self, wanted: Mapping[Node, Sequence[Check]], job: Job | None, on_gpus: bool
    ) -> defaultdict[str, dict[str, Result]]:
        """By the names of the check and of the node."""
        holding = [node for node in trains_on(list(wanted), job)[0] if on_gpus and node.is_idle]
        calls = {node: (own, job, self._credentials, self._seconds) for node, own in wanted.items()}
        by_check = defaultdict[str, dict[str, Result]](dict)
        for node, answer in self._ask(calls, run_checks, self._seconds + checks.TASK_SECONDS, holding).items():
            is_lost = isinstance(answer, str)
            for result in [Result(one.name, "failed", answer) for one in wanted[node]] if is_lost else answer:
                by_check[result.name][node.name] = result
        return by_check

    def _ask(
        self,
        calls: Mapping[Node, tuple[object, ...]],
        function: Callable[..., Any],
        seconds: float,
        holding: Sequence[Node] = (),
    ) -> dict[Node, Any]:
        """What `function` returns on each node, or a sentence on why it did not. `holding` reserve their GPUs."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # Its process ends with it, since it changes the environment.
        task = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(function)
        pending = {
            node: task.options(
                num_gpus=node.has.gpus * (node in holding),
                scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
            ).remote(*arguments)
            for node, arguments in calls.items()
        }
        ray.wait(list(pending.values()), num_returns=len(pending), timeout=seconds)
        answers = {}
        for node, reference in pending.items():
            try:
                answers[node] = ray.get(reference, timeout=0)
            except ray.exceptions.GetTimeoutError:
                ray.cancel(reference, force=True)
                answers[node] = f"It gave no answer in {seconds:g} s. Raise --seconds, or restart Ray there."
            except ray.exceptions.RayTaskError as error:
                cause = str(error).strip().splitlines()[-1].rstrip(".")
                answers[node] = f"{cause}. Install the same checkout of this package there."
            except ray.exceptions.RayError as error:
                answers[node] = f"Its task was lost ({type(error).__name__}). See Ray's logs there, and restart it."
        return answers
