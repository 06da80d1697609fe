"""The fast step: each bucket's forward and backward pass is captured once as a CUDA graph, then replayed.

A graph reads fixed input tensors and adds to the gradient buffer, both allocated outside its memory pool, and has no
outputs. Nothing in the pool outlives a replay, so all graphs can share one pool and run in any order.
"""

import gc
import threading
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from orchestrator.logs import log
from orchestrator.models import memory
from orchestrator.models.compiling import is_finite, mismatch
from orchestrator.models.types import Inputs
from orchestrator.text import first_line
from orchestrator.training.speedups import parity

Pass = Callable[[Inputs], None]
_FIRST_PAUSE = 64  # micro-batches
NO_ROOM = "capturing ran out of memory"
CAPTURING = threading.Lock()
"""Locked during a capture, when the allocator cannot free its cached blocks for another thread."""


def shapes_of(inputs: Inputs) -> Hashable:
    return tuple((name, tensor.shape, tensor.dtype) for name, tensor in sorted(inputs.items()))


class BrokenCapture(Exception):
    """It ends the worker, since torch may keep the pool, and leave the allocator and the generator in capture mode."""


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def rehearse(self, run: Callable[[], None]) -> None:
        """Run eagerly, under the conditions of a capture."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                run()  # libraries set themselves up on first use, which a capture cannot contain
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def capture(self, run: Callable[[], object]) -> Callable[[], None]:
        """Record `run` without executing it, and return its replay."""
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # collecting an old graph or a compiled kernel calls CUDA in ways that would end the capture
        try:
            # `thread_local` lets the prefetcher's thread and NCCL's watchdog go on calling CUDA meanwhile.
            with CAPTURING, torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                run()
        except torch.OutOfMemoryError:  # the allocator refused, and the capture itself has ended in good order
            raise
        except RuntimeError as error:
            raise BrokenCapture(first_line(error.__context__ or error)) from error
        finally:
            gc.enable()
        return graph.replay

    def reset(self) -> None:
        """Free the graphs' memory."""
        torch.cuda.current_stream().synchronize()  # raises after an error that the process cannot survive
        self._pool = torch.cuda.graph_pool_handle()
        torch.cuda.empty_cache()


def recorder_for(device: torch.device) -> CudaRecorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


class GraphedPass:
    """Runs a pass as a graph where that is verified equal to running it eagerly, and eagerly otherwise."""

    def __init__(self, eager: Pass, flat_grads: Tensor, recorder: CudaRecorder, tolerance: float) -> None:
        """`eager` adds its gradients to `flat_grads`, and its loss to the last element."""
        self._eager, self._flat_grads, self._recorder, self._tolerance = eager, flat_grads, recorder, tolerance
        self._graphs: dict[Hashable, tuple[dict[str, Tensor], Callable[[], None]]] = {}
        self._verified: set[Hashable] = set()
        self.eager_reason: str | None = None
        self.failure: str | None = None
        """The `eager_reason`, where it would hold on a larger GPU too."""
        self.captures = 0
        self._paused, self._pause = 0, _FIRST_PAUSE

    @property
    def holds_memory(self) -> bool:
        return bool(self._graphs)

    def release(self, eager_reason: str | None = None) -> None:
        """Free the graphs' memory. They are captured again when needed, unless a reason ends their use."""
        self._graphs.clear()
        self._recorder.reset()
        if eager_reason:
            self.eager_reason = eager_reason
            log.info(f"Going on without CUDA graphs, because {eager_reason}.")

    def pause(self) -> None:
        """The encoders need the pool's memory, until the cache is warm. Each pause is twice as long as the last."""
        if self._pause == _FIRST_PAUSE:
            log.info("CUDA graphs are paused while the encoders need their memory.")
        self._paused, self._pause = self._pause, 2 * self._pause

    def forget(self) -> None:
        """The pass has changed, so every graph must be captured and compared again."""
        self._verified.clear()
        self.release()

    def try_again(self) -> None:
        """After a `failure` whose cause has been removed."""
        self.eager_reason = self.failure = None
        self.forget()

    def is_new(self, inputs: Inputs) -> bool:
        return self.will_capture(inputs) and shapes_of(inputs) not in self._verified

    def will_capture(self, inputs: Inputs) -> bool:
        return self.eager_reason is None and not self._paused and shapes_of(inputs) not in self._graphs

    def __call__(self, inputs: Inputs, reseed: Callable[[], object]) -> bool:
        """Returns whether a graph ran. If none did, the eager pass is the caller's to run."""
        shapes = shapes_of(inputs)
        if self.will_capture(inputs):
            with parity.preserve(self._flat_grads):
                self._capture(shapes, inputs, reseed)
            self.captures += 1
        if shapes not in self._graphs:
            self._paused = max(0, self._paused - 1)
            return False
        reseed()
        fixed, replay = self._graphs[shapes]
        for name, tensor in inputs.items():
            fixed[name].copy_(tensor, non_blocking=True)
        replay()
        return True

    def _capture(self, shapes: Hashable, inputs: Inputs, reseed: Callable[[], object]) -> None:
        again = True
        while again:
            again, reason = False, None
            try:
                reason = self.failure = self._capture_and_compare(shapes, inputs, reseed)
            except RuntimeError as error:
                if memory.ran_out(error):
                    # The eager rehearsal cannot use the pool. With the other graphs gone, it may fit.
                    again = self.holds_memory
                    reason = None if again else NO_ROOM
                else:
                    reason = self.failure = f"capture failed ({first_line(error)})"
            if again or reason:
                self.release(reason)

    def _capture_and_compare(self, shapes: Hashable, inputs: Inputs, reseed: Callable[[], object]) -> str | None:
        fixed = {name: tensor.clone() for name, tensor in inputs.items()}
        if shapes in self._verified:
            self._graphs[shapes] = (fixed, self._recorder.capture(lambda: self._eager(fixed)))
            return None

        expected = parity.outcome(self._flat_grads, reseed, lambda: self._recorder.rehearse(lambda: self._eager(fixed)))
        if not is_finite(expected):
            return None  # an fp16 overflow shows nothing; the bucket's next micro-batch tries again
        # The graph is recorded on other values than it is checked on, so one that kept a value is found out.
        for tensor in fixed.values():
            tensor.zero_()
        replay = self._recorder.capture(lambda: self._eager(fixed))
        for name, tensor in inputs.items():
            fixed[name].copy_(tensor)
        got = parity.outcome(self._flat_grads, reseed, replay)
        if reason := mismatch(expected, got, self._tolerance, "the graph's"):
            return reason
        self._graphs[shapes] = (fixed, replay)
        self._verified.add(shapes)
        return None
