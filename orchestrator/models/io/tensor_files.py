"""safetensors files that are read by range and written a tensor at a time. The library does neither in a bucket."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.storage import Location

DTYPES = {  # in the order in which the library writes them, which keeps every tensor aligned
    "I64": torch.int64,
    "F64": torch.float64,
    "F32": torch.float32,
    "I32": torch.int32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I16": torch.int16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_MAX_HEADER_BYTES = 100_000_000  # the library's own limit
_REQUESTS = 8  # at once
_JOINED_BYTES = 8 << 20  # neighbours in a file share a request up to this


class StoredTensor(NamedTuple):
    file: Location
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize

    def rows(self, rows: range) -> "StoredTensor":
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return self._replace(start=self.start + rows.start * row_bytes, shape=(len(rows), *self.shape[1:]))

    def read(self) -> Tensor:
        """Raises `OSError`."""
        if self.start == self.end:
            return torch.empty(self.shape, dtype=self.dtype)
        return torch.frombuffer(_read(self.file, self.start, self.end), dtype=self.dtype).view(self.shape)


class LazyTensors(Mapping[str, Tensor]):
    """Each is fetched when it is asked for, and not kept. `outlines` are on the meta device."""

    def __init__(self, outlines: Mapping[str, Tensor], fetch: Callable[[str], Tensor]) -> None:
        self.outlines, self._fetch = outlines, fetch

    @staticmethod
    def of(tensors: Mapping[str, Tensor]) -> "LazyTensors":
        if isinstance(tensors, LazyTensors):
            return tensors
        return LazyTensors({name: one.detach().to("meta") for name, one in tensors.items()}, tensors.__getitem__)

    def __contains__(self, name: object) -> bool:
        return name in self.outlines

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.outlines:
            raise KeyError(name)
        return self._fetch(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.outlines)

    def __len__(self) -> int:
        return len(self.outlines)


def header(file: Location) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Where each tensor lies, and the notes. Raises `ValueError` for a file that is cut off or of another kind."""
    length = int.from_bytes(file.read(0, 8), "little")
    try:
        entries = json.loads(file.read(8, length if length <= _MAX_HEADER_BYTES else 0))
        notes = entries.pop("__metadata__", None) or {}
        tensors = {
            name: StoredTensor(file, 8 + length + one["data_offsets"][0], DTYPES[one["dtype"]], tuple(one["shape"]))
            for name, one in entries.items()
        }
        agrees = all(one.end == 8 + length + entries[name]["data_offsets"][1] for name, one in tensors.items())
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("its header cannot be read") from None
    entry = file.stat()
    if not (agrees and entry and entry.size == max((one.end for one in tensors.values()), default=8 + length)):
        raise ValueError("it is not of the size that its header gives")
    return tensors, notes


@contextmanager
def opened(path: Path) -> Iterator[tuple[LazyTensors, dict[str, str]]]:
    """A local file's tensors and notes. They can be read until the context ends, even if the file is deleted."""
    with path.open("rb") as file:
        stored, notes = header(Location.parse(path))

        def fetch(name: str) -> Tensor:
            tensor = torch.empty(stored[name].shape, dtype=stored[name].dtype)
            file.seek(stored[name].start)
            if file.readinto(_bytes_of(tensor)) != tensor.nbytes:
                raise OSError(f"{path} was cut off while it was read")
            return tensor

        outlines = {name: torch.empty(one.shape, dtype=one.dtype, device="meta") for name, one in stored.items()}
        yield LazyTensors(outlines, fetch), notes


def read_into(wanted: Iterable[tuple[StoredTensor, Tensor]]) -> None:
    """Fill each tensor, of any type and on any device, reading no other byte. Raises `OSError`."""
    runs: list[list[tuple[StoredTensor, Tensor]]] = []
    for stored, target in sorted(wanted, key=lambda pair: (pair[0].file.path, pair[0].start)):
        if not target.numel():
            continue
        follows = runs and (runs[-1][-1][0].file, runs[-1][-1][0].end) == (stored.file, stored.start)
        if not (follows and stored.end - runs[-1][0][0].start <= _JOINED_BYTES):
            runs.append([])
        runs[-1].append((stored, target))
    pending = deque[tuple[list[tuple[StoredTensor, Tensor]], Future[bytearray]]]()

    def place_oldest() -> None:
        run, reading = pending.popleft()
        for stored, target in run:
            offset, count = stored.start - run[0][0].start, math.prod(stored.shape)
            values = torch.frombuffer(reading.result(), dtype=stored.dtype, count=count, offset=offset)
            target.detach().copy_(values.view(stored.shape))

    with ThreadPoolExecutor(_REQUESTS, "tensors") as threads:
        for run in runs:
            pending.append((run, threads.submit(_read, run[0][0].file, run[0][0].start, run[-1][0].end)))
            if len(pending) == (2 if run[0][0].file.is_local else _REQUESTS):
                place_oldest()
        while pending:
            place_oldest()


def _read(file: Location, start: int, end: int) -> bytearray:
    if len(data := bytearray(file.read(start, end - start))) != end - start:
        raise OSError(f"{file.name} was cut off while it was read")
    return data


def pieces(tensors: LazyTensors, notes: Mapping[str, str] | None = None) -> Iterator[memoryview]:
    """The bytes of a file of them, from its start to its end."""
    kinds, outlines = {dtype: name for name, dtype in DTYPES.items()}, tensors.outlines
    names = sorted(outlines, key=lambda name: (list(kinds).index(outlines[name].dtype), name))
    entries, end = dict[str, object]({"__metadata__": notes} if notes else {}), 0
    for name in names:
        one, start, end = outlines[name], end, end + outlines[name].nbytes
        entries[name] = {"dtype": kinds[one.dtype], "shape": list(one.shape), "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield memoryview(len(text).to_bytes(8, "little") + text)
    for name in names:
        yield _bytes_of(tensors[name].contiguous())


def write(tensors: LazyTensors, path: Path, notes: Mapping[str, str] | None = None) -> None:
    with path.open("wb") as file:
        file.writelines(pieces(tensors, notes))


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())
