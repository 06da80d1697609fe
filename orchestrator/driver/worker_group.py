"""The workers as a Ray Train worker group.

The process group is set up here and not by Ray's torch back end. That keeps torch out of the command's and the
controller's processes, starts the stream before the slow imports, and binds the rendezvous to the node's own address.
"""

import faulthandler
import gc
import os
import socket
import tempfile
import threading
import time
import uuid
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import psutil
import ray
import ray.train
from ray import cloudpickle
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.callbacks.working_dir_setup import WorkingDirectorySetupCallback
from ray.train.v2._internal.execution.callback import ControllerCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.placement_group import PlacementGroup, placement_group_table, remove_placement_group

from orchestrator.cluster.capacity import Bundle
from orchestrator.cluster.event_queue import Emit, EventSender, messenger
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.errors import JobError, RunError
from orchestrator.first_use import NCCL, FirstUse
from orchestrator.loading import allocator
from orchestrator.training.config import WorkerConfig

if TYPE_CHECKING:
    from orchestrator.stream.graph import StreamIterator
    from orchestrator.training.distributed.context import DistributedContext

_ABORT_SECONDS = 3
_SIGHT_SECONDS = 10
_NCCL_SECONDS = 300


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL's direct paths need each rank to see its neighbours' GPUs


class _Config(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class _AlreadyFitted(FixedScalingPolicy):
    """A group starts only once it fits, so it need not wait for Ray's actor that asks the autoscaler for nodes."""

    def _send_resource_request(self) -> None:
        pass

    _maybe_send_resource_request = _cancel_resource_request = _send_resource_request


class _Trainer(DataParallelTrainer):
    def _initialize_and_run_controller(self, **parts: Any) -> Any:
        return super()._initialize_and_run_controller(**parts | {"scaling_policy": _AlreadyFitted(self.scaling_config)})

    def _create_default_callbacks(self) -> list[Any]:
        # Without a dashboard, the placement group cleaner cannot work, and holds up the run's end for 20 seconds.
        useless = () if ray._private.worker.get_dashboard_url() else (PlacementGroupCleanerCallback,)
        # Workers stay in the job's uploaded folder, and open their own stream.
        unwanted = (*useless, WorkingDirectorySetupCallback, DatasetsCallback)
        return [callback for callback in super()._create_default_callbacks() if not isinstance(callback, unwanted)]


class _Introduction(ControllerCallback):
    def __init__(self, post: Emit) -> None:
        self._post = post

    def after_controller_start(self, train_run_context: Any) -> None:
        # Packed, or the mailbox would spend seconds importing Ray Train, and the controller wait for it.
        self._post("controller", cloudpickle.dumps(ray.get_runtime_context().current_actor))


class WorkerGroup:
    """One group of workers, of a fixed size, from its start to its end. It starts at once, in the background."""

    def __init__(self, config: WorkerConfig, plan: ScalingPlan, event_queue: Any) -> None:
        self.ended: Future[None] = Future()
        self.controller: Any = None
        cpus = plan.cpus_each or (0 if plan.gpus_each else 0.001)
        self._resources = {"CPU": cpus} | ({"GPU": plan.gpus_each} if plan.gpus_each else {})
        self._workers, self._earlier = plan.workers, set(placement_group_table())
        threading.Thread(target=self._fit, args=(config, plan, event_queue), daemon=True, name="trainer").start()

    @property
    def unplaced(self) -> bool:
        return any(table["state"] == "PENDING" for table in self._placements().values())

    def introduce(self, controller: bytes) -> None:
        """Call with the mailbox's `controller` event."""
        self.controller = cloudpickle.loads(controller)

    def abandon(self) -> None:
        """End the workers at once, and free what they reserved."""
        if self.controller and not self.ended.done():
            ray.wait([self.controller.abort.remote()], timeout=_ABORT_SECONDS)
        if self.controller:  # one that waits for a dead node hears nothing, and a packed handle keeps any alive
            ray.kill(self.controller)
        for name in self._placements():  # also those of a controller that something else killed
            remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))

    def _placements(self) -> dict[str, Any]:
        job = ray.get_runtime_context().get_job_id()
        return {
            name: table
            for name, table in placement_group_table().items()
            if name not in self._earlier and name.endswith(job) and table["state"] != "REMOVED"
            if [one.get("CPU", 0) for one in table["bundles"].values()] == [self._resources["CPU"]] * self._workers
        }

    def _fit(self, config: WorkerConfig, plan: ScalingPlan, event_queue: Any) -> None:
        try:
            reference = ray.put(config)
            # The folder is for Ray Train's own notes; the run folder holds all that matters.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                _Trainer(
                    lambda: _run_rank(ray.get(reference), plan, event_queue),
                    backend_config=_Config(),
                    scaling_config=ray.train.ScalingConfig(
                        num_workers=plan.workers,
                        use_gpu=bool(plan.gpus_each),
                        resources_per_worker=self._resources,
                        accelerator_type=plan.accelerator_type,
                        placement_strategy="PACK" if plan.gpus_each else "SPREAD",  # a CPU worker uses every core
                        label_selector=plan.selector or None,
                    ),
                    run_config=ray.train.RunConfig(
                        name=f"orchestrator-{uuid.uuid4().hex[:8]}",
                        storage_path=scratch,
                        callbacks=[_Introduction(messenger(event_queue))],
                    ),
                ).fit()
            self.ended.set_result(None)
        except BaseException as error:
            self.ended.set_exception(error)


def _run_rank(config: WorkerConfig, plan: ScalingPlan, event_queue: Any) -> None:
    gc.disable()  # collecting takes a fifth of the time of the imports, which leave little garbage
    if not plan.gpus_each:
        allocator.keep_freed_memory()
        allocator.use_huge_pages()
    config.stream_config.credentials.adopt()
    context = ray.train.get_context()
    rank = context.get_world_rank()
    with closing(EventSender(event_queue)) as line:
        try:
            line.send("worker", (rank, Bundle(ray.get_runtime_context().get_node_id(), plan.cpus_each, plan.gpus_each)))
            if rank == 0:
                line.activity = lambda: "loading the model"
            _check_output(config)
            stream_iterator, address, listener = _meet(config, plan, rank, event_queue)
            if rank == 0:
                line.send("desk", stream_iterator.actors.coordinator)
            micro_steps = stream_iterator.micro_steps(lambda: line.stop_requested)
            # NCCL refuses two ranks on one GPU.
            nccl = plan.gpus_each == 1 and plan.workers > 1 and config.train.distributed_backend == "auto"
            world = _join(context, plan, address, listener, "nccl" if nccl else "gloo")
            if nccl:
                _try_nccl(world, FirstUse(line.send, rank, world.synchronize))

            from orchestrator.training.worker import work

            gc.freeze()
            gc.enable()
            work(config, micro_steps, stream_iterator.actors.cache(), world, line)
        except (JobError, RunError) as error:
            line.send("fault", error)
            raise


def _check_output(config: WorkerConfig) -> None:
    for _ in range(_SIGHT_SECONDS):  # a network file system may show a new file late
        with suppress(OSError):
            if config.folder.launch.read().decode() == config.launch:
                return
        time.sleep(1)
    raise JobError(
        f"A worker on {socket.gethostname()} cannot see the output {config.folder}. "
        "On several nodes, put the output in object storage or on a shared file system."
    )


def _meet(
    config: WorkerConfig, plan: ScalingPlan, rank: int, event_queue: Any
) -> tuple["StreamIterator", tuple[str, int], Any]:
    """Open the stream, and learn where rank 0 listens."""
    from orchestrator.stream.graph import open_stream

    shared = listener = None
    if rank == 0:
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        shared = (
            open_stream(config.stream_config, config.cursor, plan, messenger(event_queue)),
            listener.getsockname()[:2],
        )
    stream_iterators, address = broadcast_from_rank_zero(shared) if plan.workers > 1 else shared  # type: ignore[misc]
    return stream_iterators[rank], address, listener


def _join(
    context: Any, plan: ScalingPlan, address: tuple[str, int], listener: socket.socket | None, backend: str
) -> "DistributedContext":
    import torch
    import torch.distributed as dist

    from orchestrator.models.catalog import quiet_libraries
    from orchestrator.training.distributed.context import TIMEOUT, DistributedContext, avoid_unsupported_links

    rank, size, neighbours = context.get_world_rank(), context.get_world_size(), context.get_local_world_size()
    if plan.gpus_each:
        from ray.train.torch import get_device

        if not torch.cuda.is_available():
            raise JobError(
                f"This node has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA build of torch "
                "that fits the driver, or set resources.gpus_per_worker=0 to train on CPU."
            )
        torch.cuda.set_device(get_device())
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(get_device())
        avoid_unsupported_links()
    if size > 1:
        place = {
            "RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_RANK": context.get_local_rank(),
            "LOCAL_WORLD_SIZE": neighbours,
        }
        place |= {"MASTER_ADDR": address[0], "MASTER_PORT": address[1]}
        os.environ.update({name: str(value) for name, value in place.items()})
        descriptor = listener.detach() if listener else None
        store = dist.TCPStore(*address, size, rank == 0, TIMEOUT, master_listen_fd=descriptor)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    elif listener:
        listener.close()
    world = DistributedContext.join(cuda=bool(plan.gpus_each))
    if plan.gpus_each:
        torch.cuda.set_device(get_device())
        world = replace(world, device=get_device())
    elif not _threads_are_chosen():  # Ray gives each worker one
        node = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
        cpus = int(min(node["Resources"].get("CPU", 1), os.cpu_count() or 1))
        world = replace(world, cores=max(1, (cpus - cpus // 8) // neighbours))
        torch.set_num_threads(world.cores)
    quiet_libraries()
    return world


def _try_nccl(world: "DistributedContext", first_use: FirstUse) -> None:
    """NCCL connects the GPUs at its first collective. On a bad link that hangs as often as it raises."""
    import torch

    world.totals([0])  # so that the time limit starts when every rank is here
    with first_use.of(NCCL):
        faulthandler.dump_traceback_later(_NCCL_SECONDS, exit=True, file=2)
        world.add_up(ones := torch.ones(1 << 20, device=world.device))
        if not ones.eq(world.size).all():
            raise RuntimeError("NCCL gave a wrong sum.")
        faulthandler.cancel_dump_traceback_later()


def _threads_are_chosen() -> bool:
    """Whether the user set OMP_NUM_THREADS, for the job or the node. This process has it in any case, from Ray."""
    given = dict(ray.get_runtime_context().runtime_env.get("env_vars") or {})
    with suppress(psutil.Error):
        given |= raylet.environ() if (raylet := psutil.Process().parent()) else {}
    return "OMP_NUM_THREADS" in given
