"""A copy of a user's loss on the `meta` device. Whatever a call does to the copy, the loss that trains is unchanged."""

import io
import pickle
import sys
import types
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle
from torch import Tensor, nn

from orchestrator.models.objectives.user_loss import UserLoss, held_by
from orchestrator.planning.meta import META


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.ModuleType and sys.modules.get(value.__name__) is not value:  # it came with the loss
            members = {name: one for name, one in vars(value).items() if name != "__builtins__"}
            return _module, (value.__name__,), members
        return super().reducer_override(value)


class _Writer(_Pickler):
    """Leaves out tensors' values."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, Tensor] = {}

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, Tensor):
            return None
        self.tensors[id(value)] = value
        return id(value)


class _StateWriter(_Pickler):
    """Only to compare. A `persistent_id`, or a module's many empty tables of hooks, would cost most of the time."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return tuple, ((id(value), value._version),)
        if isinstance(value, nn.Module):
            members = {name: one for name, one in vars(value).items() if type(one) is not OrderedDict or one}
            return type(value), (), members
        return super().reducer_override(value)


def _module(name: str) -> types.ModuleType:
    return types.ModuleType(name)


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: dict[int, Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def persistent_load(self, name: Any) -> Tensor:
        return self._tensors[name]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name == "_make_skeleton_class":  # given its id, cloudpickle would reuse the class and reset its attributes
            return lambda *given: found(*given[:4], None, *given[5:])
        return found


@contextmanager
def _by_value(function: object) -> Iterator[None]:
    """A loss of an installed package would otherwise be only a name, and share that module's variables."""
    home = sys.modules.get(getattr(function, "__module__", None) or "")
    is_new = home and home.__name__ not in ("functools", *cloudpickle.list_registry_pickle_by_value())
    if is_new := is_new and not home.__name__.startswith("torch."):  # type: ignore[union-attr]
        cloudpickle.register_pickle_by_value(home)
    try:
        yield
    finally:
        if is_new:
            cloudpickle.unregister_pickle_by_value(home)


def state_of(loss: UserLoss) -> bytes:
    """It changes with the attributes, the variables and the tensors that the function can reach."""
    with _by_value(loss.function):
        _StateWriter(file := io.BytesIO()).dump(loss.function)
    return file.getvalue()


def on_meta_device(loss: UserLoss) -> UserLoss:
    """Tensors that stay on the host in training do so here too. It raises whatever pickling does."""
    with _by_value(loss.function):
        (writer := _Writer(file := io.BytesIO())).dump(loss.function)
    placed, copies = set(map(id, held_by(loss.function))), {}
    for key, tensor in writer.tensors.items():
        copy = tensor.detach().clone() if tensor.is_cpu and key not in placed else tensor.detach().to(META)
        copies[key] = nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy
    return UserLoss(loss.name, _Reader(file.getvalue(), copies).load(), META)
