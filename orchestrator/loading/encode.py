"""The frozen encoders, with the cache behind them. A trainer and an actor of the encoder pool run this same code."""

import queue
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from orchestrator.cache.client import Cache
from orchestrator.cache.policy import ENCODER_OF
from orchestrator.errors import JobError, RunError
from orchestrator.first_use import FirstUse
from orchestrator.loading.micro_steps import CacheEntry, MicroBatch, MicroStep
from orchestrator.models.compiling import Compiled, to_channels_last
from orchestrator.models.family import Family

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_IDLE_MICRO_BATCHES = 64

Row = dict[str, Tensor]
"""An encoder's output for one row."""


def to_floats(pixels: Tensor) -> Tensor:
    """(n, height, width, 3) uint8 to (n, 3, height, width) in [-1, 1]."""
    return pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format).div_(127.5).sub_(1)


def keep_to_one_core() -> None:
    """Call in a helper thread before it uses torch.

    A second team of OpenMP threads makes all teams sleep between operations, which halves the speed of training on CPU.
    """
    torch.set_num_threads(1)  # threads that have used torch already keep their own number


def packed(row: Row) -> bytes:
    """Text that has a mask is stored without its padding."""
    row = row | ({"text": row["text"][row["mask"]]} if "mask" in row else {})
    return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in row.items()})


def unpacked(data: bytes) -> Row:
    row = safetensors.torch.load(data)
    if "mask" in row:
        valid, mask = row["text"], row["mask"]
        row["text"] = valid.new_zeros(len(mask), *valid.shape[1:]).index_put_((mask,), valid)
    return row


def missing(entries: Sequence[CacheEntry | None]) -> list[int]:
    return [slot for slot, entry in enumerate(entries) if entry and entry.data is None]


class Encoder:
    """Each encoder's weights load at its first miss, and leave the device when misses have stopped."""

    def __init__(
        self,
        family: Family,
        accepted: Sequence[str],
        device: torch.device,
        cache: Cache | None,
        say: Callable[[str], None] = print,
    ) -> None:
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.precision = next((one for one in accepted if one != "bf16" or has_bf16), accepted[0])
        self.family, self.device, self.cache = family, device, cache
        self.encoded: Counter[str] = Counter()
        self.has_encoded = False
        self.compiled = Compiled("the VAE", 5e-3 if self.precision == "fp32" else 5e-2, say)
        self.first_use = FirstUse()
        self._pictures = ("image", "control") if family.control == "latents" else ("image",)
        self.error: RunError | None = None
        self._modules: dict[str, nn.Module] = {}
        self._idle: dict[str, int] = {}  # for those on the device
        self._unsent: dict[tuple[str, bytes], Row] = {}
        self._outbox: queue.Queue[Any] = queue.Queue(16)
        torch.get_num_threads()  # settles this thread's number, before the helper sets its own
        threading.Thread(target=self._send, daemon=True, name="encoded").start()

    @property
    def on_device(self) -> list[str]:
        return sorted(self._idle)

    def module(self, name: str) -> nn.Module:
        if name not in self._modules:
            self._modules[name] = self.family.load_encoder(name, DTYPES[self.precision]).requires_grad_(False).eval()
        if name not in self._idle:
            self._modules[name].to(self.device)
        self._idle[name] = 0
        return self._modules[name]

    def park(self, name: str) -> None:
        if name in self._modules:  # perhaps half way to the device, when that ran out of memory
            self._modules[name].to("cpu")
        self._idle.pop(name, None)

    def tick(self) -> None:
        """Call once a micro-batch."""
        for name in list(self._idle):
            self._idle[name] += 1
            if self._idle[name] > _IDLE_MICRO_BATCHES:
                self.park(name)

    def rows(self, kind: str, batch: MicroBatch, inputs: Mapping[str, Tensor]) -> dict[int, Row]:
        """The outputs for the rows that came without an entry. `inputs` has the pixels or the tokens of all rows."""
        entries = batch.entries[kind]
        keys = {slot: entry.key for slot in missing(entries) if (entry := entries[slot])}
        first = {key: slot for slot, key in reversed(keys.items())}  # rows with one key share one encoding
        found = {key: row for key in first if (row := self._unsent.get((kind, key)))}
        keeping = self.cache is not None and kind in self.cache.settings.writes
        if keeping and self.cache and (asked := [key for key in first if key not in found]):
            # The batch was looked up some steps ago, and any rank may have encoded its samples since.
            late = zip(asked, self.cache.get([(kind, key, False) for key in asked]), strict=True)
            found |= {key: unpacked(data) for key, data in late if data}
        if slots := sorted(slot for key, slot in first.items() if key not in found):
            outputs = self._encode(kind, slots, inputs, batch.captions)
            new = {keys[slot]: {name: one[at] for name, one in outputs.items()} for at, slot in enumerate(slots)}
            kept = {keys[slot] for slot in slots if keeping and (entry := entries[slot]) and entry.cacheable}
            self._unsent |= {(kind, key): new[key] for key in kept}
            on_host = {name: one.to("cpu", non_blocking=True) for name, one in outputs.items()}
            copied = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
            self._outbox.put((kind, [key if key in kept else None for key in new], on_host, copied))
            found |= new
        return {slot: found[key] for slot, key in keys.items()}

    def completed(self, micro_step: MicroStep) -> MicroStep:
        """The pool's work: a turn with an entry for every row, and without its pixels."""
        if (batch := micro_step.batch) is None:
            return micro_step
        before, entries = self.encoded.copy(), {kind: list(own) for kind, own in batch.entries.items()}
        try:
            for kind in [kind for kind, own in entries.items() if missing(own)]:
                pixels = {name: torch.tensor(batch.arrays[name]) for name in self._pictures if kind == "latents"}
                inputs = pixels or self.family.tokenize(batch.captions)
                for slot, row in self.rows(kind, batch, {k: one.to(self.device) for k, one in inputs.items()}).items():
                    entries[kind][slot] = CacheEntry(b"", packed(row))
            self.flush()
        except (JobError, RunError) as error:
            return replace(micro_step, batch=None, error=error)
        except torch.OutOfMemoryError:
            remedy = "Raise resources.encoders.gpus, or lower train.micro_batch_size"
            return replace(micro_step, batch=None, error=JobError(f"An encoder actor ran out of GPU memory. {remedy}."))
        arrays = {name: array for name, array in batch.arrays.items() if name not in self._pictures}
        return replace(micro_step, batch=replace(batch, arrays=arrays, entries=entries, encoded=self.encoded - before))

    def flush(self) -> None:
        """Wait until the cache manager has all that was encoded here, and raise if any of it was not finite."""
        self._outbox.join()
        if self.error:
            raise self.error

    @torch.no_grad()
    def _encode(self, kind: str, slots: Sequence[int], inputs: Mapping[str, Tensor], captions: Sequence[str]) -> Row:
        def chosen(tensor: Tensor) -> Tensor:  # indexing with a list would copy it to the device, and wait
            return tensor if len(slots) == len(tensor) else torch.stack([tensor[slot] for slot in slots])

        self.encoded[kind] += len(slots)
        self.has_encoded = True
        encoder = self.module(ENCODER_OF[kind])
        if kind == "latents":
            whole = len(slots) == len(captions)
            image, *control = (self._moments(encoder, to_floats(chosen(inputs[one])), whole) for one in self._pictures)
            means = {"control": control[0][:, : self.family.channels]} if control else {}
            return {"moments": image} | means
        tokens = {name: chosen(one) for name, one in inputs.items() if name.startswith("tokens.")}
        return self.family.encode_captions(encoder, [captions[slot] for slot in slots], tokens)

    def _moments(self, vae: Any, pixels: Tensor, whole: bool) -> Tensor:
        """Only whole micro-batches are compiled for, since every other number of images would be compiled anew."""
        if whole and self.compiled.is_new(tuple(pixels.shape[-2:]), pixels.shape):
            for parameter in vae.encoder.parameters():
                parameter.data = to_channels_last(parameter.data)

            def outcome() -> list[Tensor]:
                return [self.family.encode_images(vae, pixels).float()]

            self.compiled.verify(pixels.shape, [vae.encoder], outcome, ["compiled output"], self.first_use)
        with self.compiled.used_for(pixels.shape):
            return self.family.encode_images(vae, pixels)

    def _send(self) -> None:
        """Off the step's path: wait for the outputs to reach the host, check them, and hand them to the cache."""
        keep_to_one_core()
        while True:
            kind, keys, outputs, copied = self._outbox.get()
            try:
                if copied:
                    with torch.cuda.device(self.device):  # a new thread starts on the first GPU
                        copied.synchronize()
                if not all(one.isfinite().all() for one in outputs.values()):
                    self.error = self._not_finite(kind)
                elif self.cache and any(keys):
                    rows = {key: {name: one[at] for name, one in outputs.items()} for at, key in enumerate(keys) if key}
                    self.cache.manager.put([(kind, self.precision, key, packed(row)) for key, row in rows.items()])
            except Exception as error:  # these entries are lost to the cache, which costs only time
                print(f"Entries did not reach the cache: {error!r}")
            finally:
                for key in keys:
                    self._unsent.pop((kind, key), None)
                self._outbox.task_done()

    def _not_finite(self, kind: str) -> RunError:
        remedy = "Check its weights" if self.precision == "fp32" else "Set model.encoder_precision=fp32"
        encoder = "VAE" if kind == "latents" else "text encoder"
        return RunError(f"The {encoder} gave values that are not finite at {self.precision} precision. {remedy}.")
