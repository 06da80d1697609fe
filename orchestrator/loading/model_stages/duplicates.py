"""A filter with `max_similarity`: each sample's vector against those of the samples that were kept before it."""

import numpy as np

from orchestrator.cache.keys import digest
from orchestrator.errors import JobError
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.model_stages.keys import OutputKeys
from orchestrator.loading.model_stages.outputs import vector_of
from orchestrator.loading.model_stages.store import OutputStore
from orchestrator.schedule.held_out import LABEL, training_of

_ROUNDING = 1e-5


class Duplicates:
    """The verdicts are kept too, since a run that is carried on does not see the earlier samples again."""

    def __init__(self, config: StreamConfig, store: OutputStore, at: int) -> None:
        keys, self._call, self._store = OutputKeys(config.stages, config.data), config.stages.models[at], store
        # A verdict holds only among the same samples: a copy of the data must not lose out to the original.
        before = [(call.stage.min_score, call.stage.max_similarity) for call in keys.calls[: at + 1]]
        early = [(call.stage.version, call.stage.args) for call in config.stages.calls if call.kind == "filter"]
        roots = [info.root for info in training_of(config.listing).datasets]
        # A run keeps to the data that it began with, or it would forget what it has kept when a file is added.
        data = (config.refused.listing, list(config.refused.roots)) if config.refused else (config.listing.key, roots)
        scope = digest(*data, keys.folders[:at], before, early).hex()[:16]
        self._vectors = keys.folders[at]
        self._kept, self._refused = (f"{self._vectors}-{scope}-{name}" for name in ("kept", "refused"))
        self._ids: list[str] = []
        self._matrix: np.ndarray | None = None
        self._unwritten: dict[str, dict[bytes, str]] = {}

    @property
    def refused(self) -> set[bytes]:
        """Two runs at once may each have kept the one that the other refused. Both then stay."""
        return self._store[self._refused].keys() - self._store[self._kept].keys()

    def original_of(self, key: bytes, sample: str) -> str | None:
        """The id of the kept sample that this one is too similar to. Its vector must be in the store."""
        if sample.startswith(LABEL):  # a held-out set must not change what is trained on
            return None
        if key not in self._store[self._kept] and key not in self._store[self._refused]:
            original = self._compare(vector_of(self._store[self._vectors][key]), sample)
            folder = self._kept if original is None else self._refused
            self._store[folder][key] = self._unwritten.setdefault(folder, {})[key] = original or sample
        return None if key in self._store[self._kept] else str(self._store[self._refused][key])

    def flush(self) -> None:
        while self._unwritten:
            self._store.write(*self._unwritten.popitem())

    def _compare(self, vector: np.ndarray, sample: str) -> str | None:
        if self._matrix is None:
            self._matrix, vectors = np.zeros((64, len(vector)), np.float32), self._store[self._vectors]
            for key, name in self._store[self._kept].items():
                if key in vectors:
                    self._add(vector_of(vectors[key]), name)
        self._check(vector, sample)
        similarities, most = self._matrix[: len(self._ids)] @ vector, self._call.stage.max_similarity or 1
        # A sample whose file has changed meets its own earlier vector.
        close = [at for at in np.flatnonzero(similarities >= most - _ROUNDING) if self._ids[at] != sample]
        if close:
            return self._ids[max(close, key=lambda at: similarities[at])]
        self._add(vector, sample)
        return None

    def _add(self, vector: np.ndarray, sample: str) -> None:
        assert self._matrix is not None
        self._check(vector, sample)
        if len(self._ids) == len(self._matrix):
            self._matrix = np.concatenate([self._matrix, np.zeros_like(self._matrix)])
        self._matrix[len(self._ids)] = vector
        self._ids.append(sample)

    def _check(self, vector: np.ndarray, sample: str) -> None:
        if self._matrix is not None and len(vector) != self._matrix.shape[1]:
            lengths = f"{len(vector)} numbers for {sample}, and {self._matrix.shape[1]} for another sample"
            raise JobError(f"{self._call.title} returned {lengths}. Have it return vectors of one length.")
