"""A user's `train.loss`: making it, calling it, and the messages that name it."""

import functools
import inspect
import math
import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.errors import JobError
from orchestrator.job import Train, code
from orchestrator.job.loss import called, parameters_of
from orchestrator.models import memory
from orchestrator.models.objectives.losses import LossInputs
from orchestrator.seeding import GLOBAL_GENERATORS, seed_for, seed_host
from orchestrator.text import first_line

_CARRY_ON = "Mend it, and run the same command to carry on."
_NOT_THE_USERS = (os.path.dirname(torch.__file__) + os.sep, __file__)


class UserLoss:
    """A failure is kept as `error` and not raised, and the losses are NaN from then on.

    So the pass still ends, as sharded ranks need it to, and the loop stops all ranks at one step.
    """

    def __init__(self, name: code.Code, function: Any, device: torch.device | None = None) -> None:
        self.name, self.function, self._takes = name, function, parameters_of(name)
        self._gave_nan = torch.zeros((), dtype=torch.bool, device=device)
        self.error: JobError | None = None
        self.cause = ""
        """The error's words on what the function did."""

    @staticmethod
    def of(train: Train, device: torch.device | None, copies: code.Copies | None = None) -> "UserLoss":
        """Without a device, its tensors stay where they are. `copies` gives the callbacks and the metrics too."""
        name = code.Code.named(train.loss, "loss")
        if copies and name.shared:
            function = _make(name, copies.of(name), train.seed)
        else:
            function = _made(name, name.packed, train.seed)
        for one in held_by(function) if device else ():
            if isinstance(one, nn.Module):
                one.to(device)
            else:
                one.data = one.data.to(device)
        return UserLoss(name, function, device)

    @property
    def tensors(self) -> list[Tensor]:
        """Those that move to the device."""
        return [one for one in held_by(self.function) if isinstance(one, Tensor)]

    def check(self) -> JobError | None:
        """The error, with that of a result which was not finite. This waits for the device."""
        if not self.error and self._gave_nan:
            self.error = JobError(
                f"The loss {self.name} gave a result or a gradient that is not finite, from a finite prediction "
                f"({_definition(self.function)}). Look for a division by zero, such as by a black mask's sum, for a "
                f"root or a logarithm of zero, or for arithmetic in fp16. {_CARRY_ON}"
            )
        return self.error

    def __call__(self, given: LossInputs) -> Tensor:
        rows = len(given.target)
        real = given.target.new_ones(rows, dtype=torch.bool) if given.weights is None else given.weights != 0
        # A padding row is zeros, which a loss may divide by. It is given as a copy of a real row, and left out after.
        sources = torch.where(real, torch.arange(rows, device=real.device), real.int().argmax())
        prediction = given.prediction.float()
        own = prediction.detach().index_select(0, sources).requires_grad_(prediction.requires_grad)
        mask = given.target.new_ones(()).expand_as(given.target) if given.mask is None else given.mask
        offered = given._replace(mask=mask)._asdict()
        # These are copies, so it may change them in place.
        values = {name: offered[name].index_select(0, sources) for name in self._takes if name != "prediction"}
        losses = self._guarded(lambda: self._checked(self._call(prediction=own.clone(), **values), own))

        def backward(upstream: Tensor) -> Tensor:
            gradient = None if losses is None else self._guarded(lambda: self._gradient(losses, own, upstream))
            if gradient is None:
                return torch.full_like(own, math.nan)
            # The step looks only at its gradient, and that of log(-1) is finite.
            gradient = torch.where(shown.isfinite().all(), gradient, math.nan)
            gradient = torch.where(real.view(-1, *[1] * (own.ndim - 1)), gradient, 0)
            # Where `mse` would not be finite either, the model has overflowed or diverged.
            is_sound = ((own.detach() - given.target).square().sum() + upstream.sum()).isfinite()
            self._gave_nan.logical_or_(is_sound & ~gradient.isfinite().all())
            return gradient

        shown = own.new_full((rows,), math.nan) if losses is None else torch.where(real, losses.detach(), 0)
        joined: Tensor = _Joined.apply(prediction, shown, backward)
        return joined

    def _call(self, **values: Tensor) -> object:
        with GLOBAL_GENERATORS:
            return self.function(**values)

    def _guarded(self, work: Callable[[], Tensor]) -> Tensor | None:
        if self.error:
            return None
        try:
            return work()
        except _Unfit as unfit:
            self.cause, remedy = unfit.args
        except (Exception, SystemExit) as error:
            # The step has remedies for a lack of memory, and for a capture that fails.
            if isinstance(error, RuntimeError) and (memory.may_have_run_out(error) or _is_capturing()):
                raise
            self.cause, remedy = _raised(error, self.function), _CARRY_ON
        self.error = JobError(f"The loss {self.name} {self.cause}. {remedy}")
        return None

    def _checked(self, result: object, prediction: Tensor) -> Tensor:
        rows = len(prediction)
        if not (isinstance(result, Tensor) and result.shape[:1] == (rows,) and result.numel() == rows):
            found = type(result).__name__
            if isinstance(result, Tensor):
                found = f"the shape {tuple(result.shape)}" if result.ndim else "a scalar"
            raise _Unfit(
                f"returned {found} ({_definition(self.function)})",
                f"Have it return a tensor with one number a sample, here of shape ({rows},), such as "
                "errors.flatten(1).mean(1).",
            )
        if prediction.requires_grad and not result.requires_grad:
            raise self._no_gradient()
        return result.reshape(rows).to(prediction.device, torch.float32)

    def _gradient(self, losses: Tensor, prediction: Tensor, upstream: Tensor) -> Tensor:
        (gradient,) = torch.autograd.grad(losses, prediction, upstream, allow_unused=True)
        if gradient is None:
            raise self._no_gradient()
        return gradient

    def _no_gradient(self) -> "_Unfit":
        return _Unfit(
            f"returned a result with no gradient for the prediction ({_definition(self.function)})",
            "Compute it from prediction with torch, and without detach(), item(), NumPy or no_grad().",
        )


class _Unfit(Exception):
    """What the function returned, and the remedy."""


class _Joined(torch.autograd.Function):
    """The user's function has a backward pass of its own, so that an error there does not end the model's."""

    @staticmethod
    def forward(context: Any, prediction: Tensor, losses: Tensor, backward: Callable[[Tensor], Tensor]) -> Tensor:
        context.own_backward = backward
        return losses.clone()

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return context.own_backward(upstream), None, None


@functools.lru_cache(4)
def _made(name: str, packed: bytes, seed: int) -> Any:
    """Once in each process."""
    return _make(name, code.unpack(packed), seed)


def _make(name: str, target: Any, seed: int) -> Any:
    """With the same random weights in all processes. Its modules are frozen."""
    function = target
    if isinstance(target, type):
        try:
            with GLOBAL_GENERATORS:
                seed_host(seed_for(seed, "loss"))
                torch.cuda.manual_seed_all(seed_for(seed, "loss"))
                function = target()
        except (Exception, SystemExit) as error:
            raise JobError(f"The loss {name} {_raised(error, target)} while being made. {_CARRY_ON}") from None
    for one in held_by(function):
        if isinstance(one, nn.Module):
            one.requires_grad_(False).eval()
    return function


def held_by(function: Any) -> Iterator[nn.Module | Tensor]:
    """An object's modules and tensors: itself, its attributes, and those in its modules, lists and dictionaries."""
    if isinstance(function, functools.partial):
        yield from (one for part in (function.func, function.args, function.keywords) for one in held_by(part))
        return
    owner = function.__self__ if inspect.ismethod(function) else function
    waiting, seen = [owner], set[int]()
    while waiting:
        if id(one := waiting.pop()) in seen:
            continue
        seen.add(id(one))
        if isinstance(one, nn.Module | Tensor):
            yield one
        if isinstance(one, list | tuple | dict):
            waiting += one.values() if isinstance(one, dict) else one
        elif one is owner or isinstance(one, nn.Module):
            waiting += [*getattr(one, "__dict__", {}).values(), *vars(type(one)).values()]


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _code_of(function: Any) -> Any:
    function = called(function)
    while isinstance(function, functools.partial):
        function = called(function.func)
    return getattr(inspect.unwrap(function), "__code__", None)


def _definition(function: Any) -> str:
    found = _code_of(function)
    return f"line {found.co_firstlineno}, in {found.co_name}" if found else "in compiled code"


def _raised(error: BaseException, function: Any) -> str:
    """With the innermost line of the function's own file."""
    frames = [one for one in traceback.extract_tb(error.__traceback__) if not one.filename.startswith(_NOT_THE_USERS)]
    own = [one for one in frames if one.filename == frames[0].filename]
    where = f"line {own[-1].lineno}, in {own[-1].name}" if own else f"in the backward pass of {_definition(function)}"
    return f"raised {type(error).__name__}: {first_line(error)} ({where})"
