"""What a call of a user's class or object takes, found without making the class."""

import inspect


def is_callable_class(target: object) -> bool:
    """Whether it is a class whose objects can be called."""
    return isinstance(target, type) and any("__call__" in vars(base) for base in target.__mro__)


def called_method(kind: type) -> str:
    """The one whose parameters a call must fit."""
    return "forward" if getattr(kind.__call__, "__module__", "").startswith("torch.nn.") else "__call__"


def method_signature(target: object, name: str) -> inspect.Signature:
    """Without `self`, of a class or an object."""
    signature = inspect.signature(getattr(target, name))
    if isinstance(target, type) and inspect.isfunction(inspect.getattr_static(target, name)):
        parameters = list(signature.parameters.values())
        if not parameters:
            raise TypeError("it has no parameter for self")
        return signature.replace(parameters=parameters[parameters[0].kind != parameters[0].VAR_POSITIONAL :])
    return signature
