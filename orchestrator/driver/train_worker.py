"""The process of one Ray Train worker: it opens the stream, joins the other ranks, and trains.

The process group is set up here and not by Ray's torch back end. That keeps torch out of the driver's and Ray Train's
own processes, starts the stream before the slow imports, and binds the rendezvous to the node's own address.
"""

import faulthandler
import gc
import os
import socket
import time
from contextlib import closing, suppress
from dataclasses import replace

import psutil
import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero

from orchestrator.cluster.capacity import Bundle, this_node
from orchestrator.cluster.event_queue import EventQueue, EventSender
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.errors import JobError, RunError
from orchestrator.events import Failed, Message, StreamOpened, WorkerPlaced
from orchestrator.first_use import NCCL, FirstUse
from orchestrator.lazy import torch
from orchestrator.loading import allocator
from orchestrator.logs import shown_by
from orchestrator.models.catalog import quiet_libraries
from orchestrator.training.config import WorkerConfig
from orchestrator.training.distributed.context import TIMEOUT, DistributedContext, avoid_unsupported_links

_SIGHT_SECONDS = 10
_NCCL_SECONDS = 300


def train_func(config: WorkerConfig, plan: ScalingPlan, queue: EventQueue) -> None:
    gc.disable()  # collecting takes a fifth of the time of the imports, which leave little garbage
    if not plan.gpus_each:
        allocator.keep_freed_memory()
        allocator.use_huge_pages()
    config.stream.credentials.adopt()
    rank = ray.train.get_context().get_world_rank()
    with closing(EventSender(queue)) as events, shown_by(lambda text: events.emit(Message(text)), all_threads=True):
        try:
            events.emit(WorkerPlaced(rank, Bundle(this_node(), plan.cpus_each, plan.gpus_each)))
            if rank == 0:
                events.activity = lambda: "loading the model"
            _check_output(config)
            from orchestrator.stream.graph import open_stream

            listener, iterators, address = None, [], ("", 0)
            if rank == 0:
                host = ray.util.get_node_ip_address()
                listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
                address = listener.getsockname()[:2]
                iterators = open_stream(config.stream, config.cursor, plan, this_node(), queue.emit)
                events.emit(StreamOpened(iterators[0].actors.coordinator))
            if plan.workers > 1:
                iterators, address = broadcast_from_rank_zero((iterators, address) if rank == 0 else None)
            micro_steps = iter(iterators[rank].reader(lambda: events.stop_requested))
            # NCCL refuses two ranks on one GPU.
            nccl = plan.gpus_each == 1 and plan.workers > 1 and config.train.distributed_backend == "auto"
            world = _join(bool(plan.gpus_each), address, listener, "nccl" if nccl else "gloo")
            if nccl:
                _try_nccl(world, FirstUse(events.emit, rank, world.synchronize))

            from orchestrator.training.worker import work

            gc.freeze()
            gc.enable()
            work(config, micro_steps, iterators[rank].actors.cache(), world, events)
        except (JobError, RunError) as error:
            events.emit(Failed(error))
            raise


def _check_output(config: WorkerConfig) -> None:
    for _ in range(_SIGHT_SECONDS):  # a network file system may show a new file late
        with suppress(OSError):
            if config.folder.launch.read().decode() == config.launch:
                return
        time.sleep(1)
    raise JobError(
        f"A worker on {socket.gethostname()} cannot see the output {config.folder}. "
        "On several nodes, move it to object storage or a shared file system. "
        "Once it is moved, or if it just was, run the same command with output set to its new place."
    )


def _join(cuda: bool, address: tuple[str, int], listener: socket.socket | None, backend: str) -> DistributedContext:
    context = ray.train.get_context()
    rank, size, neighbours = context.get_world_rank(), context.get_world_size(), context.get_local_world_size()
    if cuda:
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
        place = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": address[0], "MASTER_PORT": address[1]}
        place |= {"LOCAL_RANK": context.get_local_rank(), "LOCAL_WORLD_SIZE": neighbours}
        os.environ.update({name: str(value) for name, value in place.items()})
        descriptor = listener.detach() if listener else None
        store = torch.distributed.TCPStore(*address, size, rank == 0, TIMEOUT, master_listen_fd=descriptor)
        torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    elif listener:
        listener.close()
    world = DistributedContext.join(cuda)
    if cuda:
        torch.cuda.set_device(get_device())
        world = replace(world, device_name=get_device())
    elif not _threads_are_chosen():  # Ray gives each worker one
        node = next(node for node in ray.nodes() if node["NodeID"] == this_node())
        cpus = int(min(node["Resources"].get("CPU", 1), os.cpu_count() or 1))
        world = replace(world, cores=max(1, (cpus - cpus // 8) // neighbours))
        torch.set_num_threads(world.cores)
    quiet_libraries()
    return world


def _try_nccl(world: DistributedContext, first_use: FirstUse) -> None:
    """NCCL connects the GPUs at its first collective. On a bad link that hangs as often as it raises."""
    world.totals([0])  # so that the time limit starts when every rank is here
    with first_use.of(NCCL):
        faulthandler.dump_traceback_later(_NCCL_SECONDS, exit=True, file=2)
        world.all_reduce(ones := torch.ones(1 << 20, device=world.device))
        if not ones.eq(world.size).all():
            raise RuntimeError("NCCL gave a wrong sum.")
        faulthandler.cancel_dump_traceback_later()


def _threads_are_chosen() -> bool:
    """Whether the user set OMP_NUM_THREADS, for the job or the node. This process has it in any case, from Ray."""
    given = dict(ray.get_runtime_context().runtime_env.get("env_vars") or {})
    with suppress(psutil.Error):
        given |= raylet.environ() if (raylet := psutil.Process().parent()) else {}
    return "OMP_NUM_THREADS" in given
