"""Where a model's files are: a folder, a URI, a hub repository at a pinned commit, or a lone config file."""

import hashlib
import json
import os
import re
import socket
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator import text
from orchestrator.errors import JobError
from orchestrator.lazy import diffusers
from orchestrator.models.types import Json, ModelMixin
from orchestrator.storage import Entry, Location, is_uri
from orchestrator.storage.copies import copies_folder, local_copy

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_WEIGHTS = (".safetensors", ".bin")


@dataclass(frozen=True)
class ModelFiles:
    path: str
    revision: str | None = None
    """The commit, for a hub repository."""
    stamp: str | None = None
    """In object storage, a digest of the listing. It stands for a commit, so that no node loads other weights."""

    @staticmethod
    def find(path: str, revision: str | None, key: str = "model.path") -> "ModelFiles":
        """`key` is the setting that names it."""
        if not is_uri(path) and _HUB_NAME.fullmatch(path) and not os.path.lexists(path):
            return ModelFiles(path, _commit(path, revision, key))
        location, entry = locate(path, key, "Give a hub id or a diffusers folder")
        if entry is not None and not location.name.endswith(".json"):
            raise JobError(f"{key} {location} is no model. Give a hub id, a diffusers folder or a .safetensors file.")
        if location.is_local or entry is not None:
            return ModelFiles(location.uri)
        files = ModelFiles(location.uri, stamp=revision if is_stamp(revision) else _stamp(_list(location)))
        files._entries()
        return files

    def _entries(self) -> list[Entry]:
        entries = _list(Location.parse(self.path))
        if self.stamp not in (None, now := _stamp(entries)):
            remedy = f"If it was only uploaded again, set model.revision={now}. Otherwise restore it, or start anew"
            raise JobError(f"The model {self} has changed since this run began. {remedy} with --fresh.")
        return entries

    @property
    def is_config(self) -> bool:
        return self.revision is None and self.path.partition("?")[0].endswith(".json")

    def config(self, name: str) -> Json | None:
        """A JSON file of the model, or None where there is none. A lone config file answers to `config.json`."""
        try:
            if self.revision:
                data = Path(_from_hub(self.path, name, self.revision)).read_bytes()
            elif self.is_config and name != "config.json":
                return None
            else:
                data = (Location.parse(self.path) / ("" if self.is_config else name)).read(0, 1 << 22)
            parsed = json.loads(text.decode(data))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError as error:
            raise JobError(f"{name} of the model {self} is not valid JSON ({error}). Correct or replace it.") from None
        return parsed if isinstance(parsed, dict) else None

    def lacks_weights(self, subfolder: str) -> bool:
        if self.revision:
            return False
        names = [entry.path for entry in (Location.parse(self.path) / subfolder).walk()]
        return not any(name.endswith(_WEIGHTS) and "/" not in name for name in names)

    def identity(self, subfolders: Sequence[str]) -> str:
        """A digest of some components. Local files count by their content, so a copy of a model shares its cache."""
        if self.revision:
            return f"{self.path}@{self.revision}/{'+'.join(subfolders)}"
        digest = hashlib.sha256()
        for name in subfolders:
            folder = Location.parse(self.path) / name
            for entry in sorted(one for one in folder.walk() if not one.path.startswith(".")):
                if not folder.is_local:
                    digest.update(ascii((str(folder), entry)).encode())
                elif entry.path == "config.json":  # saving a model again notes its path and the library's version
                    settings = self.config(f"{name}/config.json".lstrip("/")) or {}
                    kept = {key: one for key, one in settings.items() if not re.match("_|transformers_version", key)}
                    digest.update(json.dumps(kept, sort_keys=True).encode())
                else:
                    with open((folder / entry.path).path, "rb") as file:
                        digest.update(entry.path.encode() + hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def load(self, cls: type[ModelMixin], subfolder: str, **options: object) -> ModelMixin:
        """`cls.from_pretrained` on one component. Only that component is downloaded, and only once a node."""
        path = self.path if self.revision else str(self._on_disk(subfolder))
        errors = []
        for variant in ({}, {"variant": "fp16"}, {"variant": "bf16"}) if "dtype" in options else ({},):
            try:
                return cls.from_pretrained(path, subfolder=subfolder, revision=self.revision, **variant, **options)
            except Exception as error:
                if not isinstance(error, OSError) and type(error).__name__ != "SafetensorError":
                    raise
                errors.append(str(error).strip().splitlines()[0])
                # Only absent weights are looked for as a variant: after a failed download, ranks could differ.
                if not re.search("no file named|does not appear to have a file", errors[0]):
                    break
        raise JobError(f"Cannot load {subfolder or 'the weights'} of the model {self}: {errors[0]}")

    def folder(self, without: Collection[str] = ()) -> Path:
        """The pipeline's files on this node. The weights of the parts `without` may be missing."""
        if self.revision:
            absent = dict.fromkeys(without)
            return Path(diffusers.DiffusionPipeline.download(self.path, revision=self.revision, **absent))
        return self._on_disk("")

    def _on_disk(self, subfolder: str) -> Path:
        root = Location.parse(self.path)
        if root.is_local and not root.exists():
            remedy = "On several nodes, keep the model on the hub, in object storage or on a shared file system"
            raise JobError(f"The node {socket.gethostname()} cannot see the model {self}. {remedy}.")
        if root.is_local:
            return Path(root.path)
        entries = self._entries()
        name = f"models/{hashlib.sha256(repr((str(root), entries)).encode()).hexdigest()[:32]}"
        for entry in entries:
            if entry.path.startswith(f"{subfolder}/" if subfolder else "") and ".." not in entry.path.split("/"):
                local_copy(root / entry.path, f"{name}/{entry.path}")
        return copies_folder() / name

    def __str__(self) -> str:
        return text.redact(self.path)


def locate(path: str, key: str, remedy: str) -> tuple[Location, Entry | None]:
    """What the setting `key` names, with no entry for a folder. `remedy` is for one that does not exist."""
    location = Location.parse(path, retry_seconds=20)
    try:
        return location, location.stat()
    except FileNotFoundError:
        raise JobError(f"{key} does not exist: {location}. {remedy}.") from None
    except OSError as error:
        raise JobError(f"Cannot read {key} {location}: {error}. Check the permissions or credentials.") from None


def is_stamp(revision: str | None) -> bool:
    return (revision or "").startswith("listing-")


def is_pinned(revision: str | None) -> bool:
    return is_stamp(revision) or re.fullmatch("[0-9a-f]{40}", revision or "") is not None


def _list(root: Location) -> list[Entry]:
    """Without the model card and the like, which may change at will."""
    return sorted(entry for entry in root.walk() if "/" in entry.path or entry.path.endswith((".json", *_WEIGHTS)))


def _stamp(entries: Sequence[Entry]) -> str:
    return f"listing-{hashlib.sha256(ascii([tuple(entry) for entry in entries]).encode()).hexdigest()[:16]}"


def _from_hub(repository: str, name: str, revision: str | None) -> str:
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    try:
        return hf_hub_download(repository, name, revision=revision)
    except errors.EntryNotFoundError:
        raise FileNotFoundError(name) from None


def _commit(repository: str, revision: str | None, key: str) -> str:
    from huggingface_hub import errors

    problem = "has no such model in diffusers' layout, or cannot be reached"
    for name in ("model_index.json", "config.json"):
        try:
            return Path(_from_hub(repository, name, revision)).parent.name  # a snapshot is named after its commit
        except FileNotFoundError:
            continue
        except errors.GatedRepoError:
            raise JobError(f"The model {repository} is gated. Accept its terms on the hub and set HF_TOKEN.") from None
        except errors.RevisionNotFoundError:
            raise JobError(f"The model {repository} has no revision '{revision}'. Correct model.revision.") from None
        except (OSError, ValueError):
            problem = "has no such model (a private one needs HF_TOKEN)"
            break
    cause = f"there is no such folder, and the Hugging Face Hub {problem}"
    raise JobError(f"{key} {repository} is unknown: {cause}. Correct it.")
