"""A user's function: found by its name, packed for nodes that lack its file, and known by a digest of what it does."""

import dis
import functools
import hashlib
import importlib
import io
import operator
import os
import pickle
import runpy
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder, SourceFileLoader
from typing import Any

from orchestrator.errors import JobError
from orchestrator.storage import Location

FROM_PYTHON = "python:"
CLASS_DEFAULTS = ("batch_size", "min_score", "max_similarity")
"""A stage's keys that its class may give. They are settings, and so no part of its digest."""
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(os.path.dirname(__file__)),
    )
)
_PLAIN = (str, bytes, int, float, complex, bool, type(None), type(...))


class _Local:
    """Its value stays behind when it is pickled."""

    def __init__(self, value: object = None) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return _Local, ()


class _Call:
    """It is unpickled as the result of this call."""

    def __init__(self, function: object, *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class Code(str):
    """A function's name, as a job shows it, with the function as it was when it was given."""

    packed: bytes
    digest: str
    original = _Local()
    shared: tuple[bytes, int] | None = None
    """The pickle of a list that has it beside the job's other code, and its place there."""
    columns: tuple[str, ...] = ()
    """Of a stage that is loaded: the columns of a table that it takes."""
    defaults: tuple[str, ...] = ()
    """And the parameters that are left to their defaults."""

    @staticmethod
    def of(function: object, name: str | None = None) -> "Code":
        label = getattr(function, "__qualname__", type(function).__qualname__)
        code, walk = Code(name or FROM_PYTHON + label), _Walk()
        code.packed = pack(function, f"The function {code}", as_copy=True)
        # A class's copy has only the globals that it uses, and not those that share a name with its attributes.
        walk.add(unpack(code.packed) if isinstance(function, type) else function)
        code.digest, code.original = walk.hash.hexdigest(), _Local(function)
        return code

    @staticmethod
    def named(name: str, what: str = "stage", files: dict[str, dict[str, Any]] | None = None) -> "Code":
        """`name` is `file.py:function` or `package.module:function`. `what` it is to the job goes into messages.

        `files` keeps the globals of those that have run, for the next call.
        """
        if isinstance(name, Code):
            return name
        if name.startswith(FROM_PYTHON):
            raise JobError(f"The {what} {name} was passed from Python. Pass it again, or name it as file.py:function.")
        home, _, attribute = name.rpartition(":")
        if is_file := names_file(home):
            if not (file := Location.parse(home)).is_local:
                raise JobError(f"The {what}'s file {file} must be on this machine. Download it.")
            home, name = file.path, f"{file.path}:{attribute}"
        files = {} if files is None else files
        try:
            with _importing_from(os.path.dirname(home) if is_file else os.getcwd()):
                if home not in files:
                    files[home] = runpy.run_path(home) if is_file else vars(importlib.import_module(home))
                names = files[home]
        except FileNotFoundError as error:
            raise JobError(f"The {what} {name} needs {error.filename}, which does not exist. Correct it.") from None
        except (Exception, SystemExit) as error:
            raise JobError(f"Loading {home} raised {type(error).__name__}: {error}. Mend it.") from None
        if not callable(function := names.get(attribute)):
            own = [key for key, one in names.items() if _is_offered(one, home) and key[0] != "_"]
            raise JobError(f"{home} has no function {attribute}. Name one of its own: {', '.join(own) or 'none'}.")
        return Code.of(function, name)


class Copies:
    """Of code as it was packed. Those that one of these makes share what their originals did."""

    def __init__(self) -> None:
        self._unpack = functools.cache(unpack.__wrapped__)

    def of(self, found: str) -> Any:
        assert isinstance(found, Code), "the job is not resolved"
        return self._unpack(found.shared[0])[found.shared[1]] if found.shared else self._unpack(found.packed)


def _is_offered(value: object, home: str) -> bool:
    if isinstance(value, type):  # not those that it imports
        return _is_own(value.__module__) or value.__module__.startswith(home)
    return isinstance(value, types.FunctionType)


def names_file(home: str) -> bool:
    """Whether the part of a function's name before the colon is a file, and not a module."""
    return home.lower().endswith(".py")


def pack(value: object, title: str, as_copy: bool = False, keeps_modules: bool = False) -> bytes:
    """A pickle that holds the user's own modules too, so that only installed libraries must be on each node.

    Without `as_copy`, unpickling a class in this process overwrites its methods, with their globals frozen.
    Without `keeps_modules`, a module's attributes and its functions' globals come out as two dictionaries.
    """
    import cloudpickle

    modules: dict[int, _Call] = {}

    def module_of(names: dict[str, Any]) -> _Call:
        return modules.setdefault(id(names), _Call(types.ModuleType, names.get("__name__", "")))

    class Packer(cloudpickle.Pickler):
        def reducer_override(self, one: object) -> object:
            name = one.__name__ if isinstance(one, types.ModuleType) else getattr(one, "__module__", None)
            module = sys.modules.get(name) if isinstance(name, str) else None
            if module and name not in cloudpickle.list_registry_pickle_by_value() and _is_own_source(module):
                cloudpickle.register_pickle_by_value(module)
                registered.append(module)
            reduced = super().reducer_override(one)
            by_value = not module or name in cloudpickle.list_registry_pickle_by_value()
            if keeps_modules and type(one) is types.ModuleType and by_value:
                members = {key: member for key, member in vars(one).items() if key != "__builtins__"}
                return operator.getitem, ([module_of(vars(one))], 0), members
            if keeps_modules and isinstance(one, types.FunctionType) and isinstance(reduced, tuple):
                make, (body, basics, *definition), *state = reduced
                return (
                    make,
                    (body, _Call(operator.ior, _Call(vars, module_of(one.__globals__)), basics), *definition),
                    *state,
                )
            if as_copy and isinstance(reduced, tuple) and getattr(reduced[0], "__name__", "") == "_make_skeleton_class":
                make, (*definition, _tracking_id, extra), *state = reduced
                return make, (*definition, None, extra), *state
            return reduced

    file, registered = io.BytesIO(), list[types.ModuleType]()
    try:
        Packer(file).dump(value)
    except Exception as error:
        raise JobError(
            f"{title} cannot be sent to the actors ({error}). Open files, connections and models inside the function."
        ) from None
    finally:
        for module in registered:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


@functools.lru_cache(64)
def unpack(packed: bytes) -> Any:
    """Once in each process, so that what a function keeps between calls stays."""
    try:
        return pickle.loads(packed)
    except Exception as error:
        raise JobError(f"An actor cannot load your code ({error!r}). Install what it imports on every node.") from None


@contextmanager
def _importing_from(folder: str) -> Iterator[None]:
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(folder)


def _is_own_source(module: types.ModuleType) -> bool:
    path = getattr(module, "__file__", None)
    if not (isinstance(path, str) and path.endswith(".py") and os.path.isabs(path)):
        return False
    # An environment may take libraries from another's folder, through a .pth file or PYTHONPATH.
    return not (path.startswith(_LIBRARIES) or f"{os.sep}site-packages{os.sep}" in path)


def _is_own(name: str | None) -> bool:
    return name == "__main__" or name not in sys.modules or _is_own_source(sys.modules[name])


class _Walk:
    """Hashes code, and the values and own functions that it names. Comments, line numbers and paths do not count."""

    def __init__(self) -> None:
        self.hash = hashlib.blake2b(digest_size=8)
        self._seen: dict[int, object] = {}

    def add(self, value: object) -> None:
        if isinstance(value, _PLAIN):
            self.hash.update(value if isinstance(value, bytes) else ascii(value).encode())
        elif isinstance(value, tuple) or id(value) not in self._seen:
            self._seen[id(value)] = value
            self.hash.update(type(value).__name__.encode())
            for part in self._parts(value):
                self.add(part)
        self.hash.update(b";")

    def _parts(self, value: Any) -> list[object]:
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        if isinstance(value, types.ModuleType):
            return [value.__name__, *(_members(value) if _is_own_source(value) else ())]
        if isinstance(value, types.FunctionType) and _is_own(value.__module__):
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
            names = sorted(name for name in _names_in(value.__code__) if not name.startswith("__"))
            named = [value.__globals__[name] for name in names if name in value.__globals__]
            named += _imported_in(value.__code__)
            return [value.__code__, value.__defaults__, value.__kwdefaults__, *cells, *named]
        if isinstance(value, type) and _is_own(value.__module__):
            ignored = CLASS_DEFAULTS if len(self._seen) == 1 else ()  # of the class that was added itself
            return [value.__bases__, *(one for one in _members(value) if one[0] not in ignored)]
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
            return [value.__module__, value.__qualname__, getattr(value, "__wrapped__", None)]
        if isinstance(value, staticmethod | classmethod | property) or hasattr(type(value), "cache_info"):
            return [value.fget if isinstance(value, property) else value.__wrapped__]
        if isinstance(value, set | frozenset):
            return sorted(value, key=ascii)
        if type(value) in (list, tuple, dict):
            return list(value.items() if isinstance(value, dict) else value)
        if type(value).__module__.startswith("torch") and hasattr(value, "numpy"):  # its pickle holds an address
            return [value.detach().cpu().double().numpy()]
        try:
            reduced = value.__reduce_ex__(4)
        except (TypeError, pickle.PicklingError):
            return [getattr(value, "pattern", None)]
        if isinstance(reduced, str):
            return [reduced]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(one) for one in code.co_consts if isinstance(one, types.CodeType))
    return set(code.co_names).union(*inner)


def _members(home: type | types.ModuleType) -> list[tuple[str, object]]:
    """Without what Python itself keeps there, such as paths and line numbers."""
    return sorted(
        (key, one)
        for key, one in vars(home).items()
        if isinstance(one, types.FunctionType) or not key.startswith(("__", "_abc_"))
    )


def _imported_in(code: types.CodeType) -> Iterator[types.CodeType | None]:
    """The code of the user's modules that a function imports as it runs."""
    for name in (one.argval for one in dis.get_instructions(code) if one.opname == "IMPORT_NAME"):
        folders = [os.path.dirname(code.co_filename), *sys.path]
        for part in name.split("."):
            if not (spec := PathFinder.find_spec(part, folders)):
                break
            if isinstance(spec.loader, SourceFileLoader) and not spec.loader.path.startswith(_LIBRARIES):
                with suppress(SyntaxError):  # the import will say so
                    yield spec.loader.get_code(part)
            folders = list(spec.submodule_search_locations or ()) if spec.origin else []
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _imported_in(inner)
