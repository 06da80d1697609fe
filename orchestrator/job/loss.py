"""What a user's `train.loss` takes. It is checked without torch, and without making its class."""

import functools
import inspect
from typing import Any

from orchestrator.errors import JobError
from orchestrator.job import code
from orchestrator.job.signatures import called_method, is_callable_class, method_signature

BUILT_IN = ("mse", "huber")
OFFERED = ("prediction", "target", "noisy", "clean", "timesteps", "mask")
DIGEST = "loss_digest"
"""Among a checkpoint's counts."""


def parameters_of(loss: code.Code) -> tuple[str, ...]:
    """Those of `OFFERED` that it takes."""
    target = code.unpack(loss.packed)
    remedy = f"Let it take prediction, and any of {', '.join(OFFERED[1:-1])} and {OFFERED[-1]}, by name."
    try:
        if isinstance(target, type):
            inspect.signature(target).bind()
    except (TypeError, ValueError) as error:
        raise JobError(f"The loss {loss} cannot be made ({error}). Give each argument of __init__ a default.") from None
    try:
        is_class = is_callable_class(target)
        signature = method_signature(target, called_method(target)) if is_class else inspect.signature(called(target))
        takes_all = any(one.kind is one.VAR_KEYWORD for one in signature.parameters.values())
        takes = tuple(name for name in OFFERED if takes_all or name in signature.parameters)
        signature.bind(**dict.fromkeys(takes))
    except (TypeError, ValueError) as error:
        raise JobError(f"The loss {loss} cannot be called ({error}). {remedy}") from None
    if "prediction" not in takes:
        raise JobError(f"The loss {loss} does not take the model's prediction, so nothing would train. {remedy}")
    return takes


def called(target: Any) -> Any:
    """The function that a call of this function, this object or an instance of this class runs."""
    if inspect.isroutine(target) or isinstance(target, functools.partial):
        return target
    kind = target if isinstance(target, type) else type(target)
    if not is_callable_class(kind):
        raise TypeError("its class has no __call__")
    return getattr(target, called_method(kind))


def digest_of(loss: str) -> dict[str, int]:
    """For a checkpoint's counts, so that a run which is carried on can tell that the function was mended."""
    return {DIGEST: int(loss.digest[:12], 16)} if isinstance(loss, code.Code) else {}
