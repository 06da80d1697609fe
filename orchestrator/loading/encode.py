"""The frozen encoders, with the cache behind them. A trainer and an actor of the encoder pool run this same code."""

import queue
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from orchestrator.cache.client import Cache
from orchestrator.errors import JobError, RunError
from orchestrator.first_use import FirstUse
from orchestrator.loading.micro_steps import IN_CACHE, CacheEntry, MicroBatch, MicroStep
from orchestrator.logs import log
from orchestrator.models import memory
from orchestrator.models.compiling import Compiled, to_channels_last
from orchestrator.models.encoders import EncoderSpec, specs_of
from orchestrator.models.family import Family
from orchestrator.models.io.precisions import DTYPES
from orchestrator.models.offload import EncoderOffload
from orchestrator.models.types import Inputs, Module, Tensors

_IDLE_MICRO_BATCHES = 64


def keep_to_one_core() -> None:
    """Call in a helper thread before it uses torch.

    A second pool of OpenMP threads makes all pools sleep between operations, which halves the speed of training on CPU.
    """
    torch.set_num_threads(1)  # threads that have used torch already keep their own number


def precision_on(device: torch.device, accepted: Sequence[str]) -> str:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return next((one for one in accepted if one != "bf16" or has_bf16), accepted[0])


def missing(entries: Sequence[CacheEntry | None]) -> list[int]:
    return [row for row, entry in enumerate(entries) if entry and entry.data is None]


class Encoder:
    """Each encoder's weights load at its first miss, and leave the device when misses have stopped."""

    def __init__(self, family: Family, accepted: Sequence[str], device: torch.device, cache: Cache | None) -> None:
        self.precision = precision_on(device, accepted)
        self.offloaded = False
        """Whether the text encoders are on the device only block by block, and the VAE takes one image at a time."""
        self.pins = True
        self._offloads: dict[Module, EncoderOffload] = {}
        self.family, self.device, self.cache = family, device, cache
        self.encoded: Counter[str] = Counter()
        self.has_encoded = False
        self.compiled = Compiled("the VAE", 5e-3 if self.precision == "fp32" else 5e-2)
        self.first_use = FirstUse()
        self.specs = specs_of(family)
        self.encoded_images = {name for spec in self.specs.values() for name in spec.fields} - {"caption"}
        self.error: RunError | None = None
        self._modules: dict[str, Module] = {}
        self._idle: dict[str, int] = {}  # for those on the device
        self._unsent: dict[tuple[str, bytes], Tensors] = {}
        self._outbox = queue.Queue[tuple[EncoderSpec, list[bytes | None], Tensors, torch.cuda.Event | None]](16)
        torch.get_num_threads()  # settles this thread's number, before the helper sets its own
        threading.Thread(target=self._send, daemon=True, name="encoded").start()

    @property
    def on_device(self) -> list[str]:
        return sorted(self._idle)

    def module(self, name: str) -> Module:
        if name not in self._modules:
            own = (spec.load for spec in self.specs.values() if spec.module == name)
            load = next(own, partial(self.family.load_encoder, name))
            self._modules[name] = load(DTYPES[self.precision]).requires_grad_(False).eval()
        if name not in self._idle:
            self._move(name)
        self._idle[name] = 0
        return self._modules[name]

    def _move(self, name: str) -> None:
        module = self._modules[name]
        parts = list(module.children()) if self.offloaded and name == "text_encoder" else []
        if not (parts and all(map(EncoderOffload.suits, parts))):
            module.to(self.device)
            return
        for part in parts:
            if part not in self._offloads:
                self._offloads[part] = EncoderOffload(part, self.device, self.pins)
            self._offloads[part].move()

    def _is_whole(self, name: str) -> bool:
        return name in self._modules and not any(part in self._offloads for part in self._modules[name].children())

    def park(self, name: str) -> None:
        if self._is_whole(name):  # perhaps half way to the device, when that ran out of memory
            self._modules[name].to("cpu")
        self._idle.pop(name, None)

    def offload_for_lack_of_memory(self) -> bool:
        """False if that frees nothing more."""
        if self.offloaded or not self._modules:
            return False
        self.offloaded = True
        for name in set(self._modules) - {"vae"}:
            self.park(name)
        log.info("The GPU ran out of memory. Going on with the encoders offloaded, which changes no result.")
        return True

    def tick(self) -> None:
        """Call once a micro-batch."""
        for name in list(self._idle):
            self._idle[name] += 1
            if self._idle[name] > _IDLE_MICRO_BATCHES:
                self.park(name)

    def rows(self, kind: str, batch: MicroBatch, inputs: Inputs) -> dict[int, Tensors]:
        """The outputs for the rows that came without an entry. `inputs` has the fields and the tokens of all rows."""
        spec, entries = self.specs[kind], batch.entries[kind]
        keys = {row: entry.key for row in missing(entries) if (entry := entries[row])}
        first = {key: row for row, key in reversed(keys.items())}  # rows with one key share one encoding
        found = {key: unsent for key in first if (unsent := self._unsent.get((kind, key)))}
        keeping = self.cache is not None and kind in self.cache.settings.writes
        if keeping and self.cache and (asked := [key for key in first if key not in found]):
            # The batch was looked up some steps ago, and any rank may have encoded its samples since.
            late = zip(asked, self.cache.get([(kind, key) for key in asked]), strict=True)
            found |= {key: spec.unpack(data) for key, data in late if data}
        if rows := sorted(row for key, row in first.items() if key not in found):
            outputs = self._encode_within_memory(spec, rows, batch, inputs)
            self.encoded[spec.kind] += len(rows)
            new = {keys[row]: {name: one[at] for name, one in outputs.items()} for at, row in enumerate(rows)}
            kept = {keys[row] for row in rows if keeping and (entry := entries[row]) and entry.cacheable}
            self._unsent |= {(kind, key): new[key] for key in kept}
            on_host = {name: one.to("cpu", non_blocking=True) for name, one in outputs.items()}
            copied = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
            self._outbox.put((spec, [key if key in kept else None for key in new], on_host, copied))
            found |= new
        return {row: found[key] for row, key in keys.items()}

    def complete(self, micro_step: MicroStep, filling: bool = False) -> MicroStep:
        """The pool's work: an entry for every row, in place of the images that the encoders read.

        When `filling`, no trainer waits for them, so they go to the cache alone.
        """
        if (batch := micro_step.batch) is None:
            return micro_step
        before, entries = self.encoded.copy(), {kind: list(own) for kind, own in batch.entries.items()}
        try:
            for spec in [self.specs[kind] for kind, own in entries.items() if missing(own)]:
                inputs = {name: torch.tensor(one) for name, one in batch.arrays.items() if name in spec.fields}
                inputs = {name: one.to(self.device) for name, one in (inputs | spec.tokenize(batch.captions)).items()}
                rows = memory.retrying(partial(self.rows, spec.kind, batch, inputs), self.offload_for_lack_of_memory)
                for row, outputs in rows.items():
                    entries[spec.kind][row] = CacheEntry(b"", IN_CACHE if filling else spec.pack(outputs))
            self.flush()
        except (JobError, RunError) as error:
            return replace(micro_step, batch=None, error=error)
        except torch.OutOfMemoryError:
            remedy = "Raise resources.encoders.gpus, or lower train.micro_batch_size"
            return replace(micro_step, batch=None, error=JobError(f"An encoder actor ran out of GPU memory. {remedy}."))
        fields = {name: one for name, one in batch.fields.items() if name not in self.encoded_images and not filling}
        return replace(micro_step, batch=replace(batch, fields=fields, entries=entries, encoded=self.encoded - before))

    def flush(self) -> None:
        """Wait until the cache has all that was encoded here, and raise if any of it was not finite."""
        self._outbox.join()
        if self.error:
            raise self.error

    def _encode_within_memory(self, spec: EncoderSpec, rows: list[int], batch: MicroBatch, inputs: Inputs) -> Tensors:
        if not self.offloaded:
            return self._encode(spec, rows, batch, inputs)
        groups = [[row] for row in rows] if spec.reads_images else [rows]
        outputs = [self._encode(spec, group, batch, inputs) for group in groups]
        if spec.module != "vae" and self._is_whole(spec.module):  # one that cannot be offloaded leaves whole
            self.park(spec.module)
        return {name: torch.cat([one[name] for one in outputs]) for name in outputs[0]}

    @torch.no_grad()
    def _encode(self, spec: EncoderSpec, rows: Sequence[int], batch: MicroBatch, inputs: Inputs) -> Tensors:
        self.has_encoded = True
        module, whole, captions = self.module(spec.module), len(rows) == len(batch.ids), batch.captions
        read = [name for name in spec.fields if name in inputs]
        read += [name for name in inputs if spec.reads_captions and name.startswith("tokens.")]
        # Indexing with a list would copy it to the device, and wait.
        chosen = {name: inputs[name] if whole else torch.stack([inputs[name][row] for row in rows]) for name in read}
        encode = partial(spec.encode, module, chosen, [captions[row] for row in rows])
        shapes = (spec.kind, bucket := batch.bucket.without_references, len(rows))
        # Only whole micro-batches are compiled for, since every other number of images would be compiled anew.
        if whole and self.compiled.is_new(bucket, shapes) and (part := spec.compiled_part(module)):
            for parameter in part.parameters():
                parameter.data = to_channels_last(parameter.data)
            self.compiled.verify(shapes, [part], encode, self.first_use)
        with self.compiled.used_for(shapes):
            return encode()

    def _send(self) -> None:
        """Off the step's path: wait for the outputs to reach the host, check them, and hand them to the cache."""
        keep_to_one_core()
        while True:
            spec, keys, outputs, copied = self._outbox.get()
            try:
                if copied:
                    with torch.cuda.device(self.device):  # a new thread starts on the first GPU
                        copied.synchronize()
                if not all(one.isfinite().all() for one in outputs.values()):
                    remedy = "Check its weights" if self.precision == "fp32" else "Set model.encoder_precision=fp32"
                    cause = f"The {spec.title} gave values that are not finite at {self.precision} precision"
                    self.error = RunError(f"{cause}. {remedy}.")
                elif self.cache and any(keys):
                    rows = {key: {name: one[at] for name, one in outputs.items()} for at, key in enumerate(keys) if key}
                    self.cache.writer.put(spec.kind, self.precision, {key: spec.pack(row) for key, row in rows.items()})
            except Exception as error:  # these entries are lost to the cache, which costs only time
                print(f"Entries did not reach the cache: {error!r}")
            finally:
                for key in keys:
                    self._unsent.pop((spec.kind, key or b""), None)
                self._outbox.task_done()
