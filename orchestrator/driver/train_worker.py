"""The process of one Ray Train worker: it trains in one group of ranks after another, and keeps its model.

The process group is set up here and not by Ray's torch back end. That lets it end while the process goes on, keeps
torch out of the driver's and Ray Train's own processes, and binds the rendezvous to the node's own address.
"""

from __future__ import annotations

import faulthandler
import gc
import os
import socket
import time
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import psutil
import ray

from orchestrator.cluster.capacity import this_node
from orchestrator.cluster.event_queue import EventQueue, EventSender
from orchestrator.cluster.interface import choose_gloo_interface
from orchestrator.errors import JobError, RunError
from orchestrator.events import Failed, Join, Leave, Message, Ready, Survived
from orchestrator.first_use import NCCL, FirstUse
from orchestrator.lazy import torch
from orchestrator.loading import allocator
from orchestrator.logs import shown_by
from orchestrator.models.catalog import quiet_libraries
from orchestrator.training.config import WorkerConfig
from orchestrator.training.distributed.context import TIMEOUT, DistributedContext, avoid_unsupported_links

if TYPE_CHECKING:
    from orchestrator.training.worker import Loaded

_SIGHT_SECONDS = 10
_NCCL_SECONDS = 300
_PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Start(NamedTuple):
    config: WorkerConfig
    loads_first: bool
    """Others train meanwhile. Otherwise it joins first, so that the stream starts before the slow imports."""
    encoding: bool
    """The others have needed their encoders."""


def train_func(reference: ray.ObjectRef, queue: EventQueue) -> None:
    """`reference` is to its `Start`."""
    gc.disable()  # collecting takes a fifth of the time of the imports, which leave little garbage
    device = _choose_device()  # first, since a user's family may import a library that looks for GPUs, which fixes them
    start: Start = ray.get(reference)
    if device == "cpu":
        allocator.keep_freed_memory()
        allocator.use_huge_pages()
    start.config.stream.credentials.adopt()
    events = EventSender(queue, ray.get_runtime_context().get_actor_id())
    with closing(events), shown_by(lambda text: events.emit(Message(text)), all_threads=True):
        try:
            _check_output(start.config)
            _Worker(start, events, device).serve()
        except (JobError, RunError) as error:
            events.emit(Failed(error))
            raise


class _Worker:
    def __init__(self, start: Start, events: EventSender, device: str) -> None:
        self._start, self._events, self._chosen = start, events, device
        self._world: DistributedContext | None = None
        self._broken: list[object] = []

    def serve(self) -> None:
        if self._start.loads_first:
            import orchestrator.stream.iterator  # noqa: F401

            self._loaded.prepare(self._start.config, torch.device(self._device), self._start.encoding)
        host = ray.util.get_node_ip_address()
        while True:
            with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
                self._events.emit(Ready(listener.getsockname()[:2], os.getpid()))
                if not isinstance(order := self._events.next_order(), Join):
                    raise ConnectionError("The worker lost its connection to the driver.")  # Ray Train reports it
                self._train(order, listener)

    @cached_property
    def _device(self) -> str:
        return "cpu" if self._chosen == "cpu" else _take_gpu(self._chosen)

    @cached_property
    def _loaded(self) -> Loaded:
        _ = self._device  # before any library uses the first GPU
        from orchestrator.training.worker import Loaded

        quiet_libraries()
        gc.freeze()
        gc.enable()
        return Loaded()

    def _train(self, order: Join, listener: socket.socket) -> None:
        events, (config, iterators) = self._events, ray.get(order.shared)
        if order.rank == 0:
            events.activity = lambda: "loading the model"
        iterator = iterators[order.rank]
        with closing(iterator.reader(lambda: events.stop_requested)) as reader:
            # NCCL refuses two ranks on one GPU.
            nccl = iterator.plan.gpus_each == 1 and order.size > 1 and config.train.distributed_backend == "auto"
            self._leave_process_group()
            self._world = world = _join(order, listener, self._device, "nccl" if nccl else "gloo")
            if nccl:
                _try_nccl(world, FirstUse(events.emit, order.rank, world.synchronize))
            loaded = self._loaded
            from orchestrator.training.worker import work

            with events.aborting(world.abort):
                work(config, iter(reader), iterator.actors.cache(), world, events, loaded, self._is_to_save)

    def _is_to_save(self, step: int | None, reason: str) -> bool:
        self._events.emit(Survived(step, reason))
        return self._events.next_order() == Leave(saving=True)

    def _leave_process_group(self) -> None:
        """Only now, since a rank that closed its sockets as it finished could break another's last collective."""
        if self._world is None:
            return
        from accelerate.state import AcceleratorState

        AcceleratorState._reset_state(reset_partial_state=True)  # it has the rank, by which trackers keep quiet
        if DistributedContext.is_initialized():
            if self._world.watch.reason:  # gloo's destructor would wait for the collective that a lost node never ends
                self._broken += [torch.distributed.group.WORLD, self._world.cpu_group]
            torch.distributed.destroy_process_group()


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


def _choose_device() -> str:
    """NCCL's direct paths need each rank to see its neighbours' GPUs, in one order, and neighbours may come later."""
    if not (given := ray.get_gpu_ids()):
        return "cpu"
    every = _node_environment().get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(int(_node_total("GPU")))))
    own = str(given[0])
    shares = own in every.split(",") and "MIG" not in every  # CUDA does not number every slice that is listed
    os.environ["CUDA_VISIBLE_DEVICES"] = visible = every if shares else own
    return f"cuda:{visible.split(',').index(own)}"


def _take_gpu(device: str) -> str:
    if not torch.cuda.is_available():
        raise JobError(
            f"This node has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA build of torch "
            "that fits the driver, or set resources.gpus_per_worker=0 to train on CPU."
        )
    os.environ["ACCELERATE_TORCH_DEVICE"] = device
    torch.cuda.set_device(device)
    avoid_unsupported_links()
    return device


def _join(order: Join, listener: socket.socket, device: str, backend: str) -> DistributedContext:
    rank, size, cuda = order.rank, order.size, device != "cpu"
    for name in _PLACE:
        os.environ.pop(name, None)
    if size > 1:
        place = (rank, size, order.local_rank, order.local_size, *order.address)
        os.environ.update(zip(_PLACE, map(str, place), strict=True))
        choose_gloo_interface()
        descriptor = listener.detach() if rank == 0 else None
        store = torch.distributed.TCPStore(*order.address, size, rank == 0, TIMEOUT, master_listen_fd=descriptor)
        torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    listener.close()
    world = replace(DistributedContext.join(cuda), spans_nodes=order.local_size < size)
    if cuda:
        torch.cuda.set_device(device)
        world = replace(world, device_name=device)
    elif not _threads_are_chosen():  # Ray gives each worker one
        cpus = int(min(_node_total("CPU"), os.cpu_count() or 1))
        world = replace(world, cores=max(1, (cpus - cpus // 8) // order.local_size))
        torch.set_num_threads(world.cores)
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
    given = ray.get_runtime_context().runtime_env.get("env_vars") or {}
    return "OMP_NUM_THREADS" in given or "OMP_NUM_THREADS" in _node_environment()


def _node_environment() -> dict[str, str]:
    with suppress(psutil.Error):
        return dict(raylet.environ()) if (raylet := psutil.Process().parent()) else {}
    return {}


def _node_total(resource: str) -> float:
    return float(next(node for node in ray.nodes() if node["NodeID"] == this_node())["Resources"].get(resource, 1))
