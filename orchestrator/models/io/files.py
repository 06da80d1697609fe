"""Where a model's files are: a folder, a URI, a hub repository at a pinned commit, or a lone config file."""

import hashlib
import json
import os
import re
import socket
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pickle import UnpicklingError

from orchestrator import text
from orchestrator.errors import JobError, Outage
from orchestrator.logs import log
from orchestrator.models.io import checksums, hub, layout, pipeline_index
from orchestrator.models.io.checksums import Checksum
from orchestrator.models.io.layout import Weights
from orchestrator.models.types import Json, ModelMixin
from orchestrator.storage import Entry, Location, is_uri
from orchestrator.storage.copies import copies_folder, local_copy

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_WEIGHTS = (".safetensors", ".bin")
_OTHER_SHAPE = re.compile("ignore_mismatched_sizes|size mismatch")  # neither library has an error class for it


@dataclass(frozen=True)
class ModelFiles:
    path: str
    revision: str | None = None
    """The commit, for a hub repository."""
    stamp: str | None = None
    """In object storage, a digest of the listing. It stands for a commit, so that no node loads other weights."""
    # The driver fills these two before it sends the model to the workers, so that every rank loads the same.
    _weights: dict[str, Weights | None] = field(default_factory=dict, compare=False, repr=False)
    _checksums: dict[str, Checksum] = field(default_factory=dict, compare=False, repr=False)

    @staticmethod
    def find(path: str, revision: str | None, key: str = "model.path") -> "ModelFiles":
        """`key` is the setting that names it."""
        if not is_uri(path) and _HUB_NAME.fullmatch(path) and not os.path.lexists(path):
            return ModelFiles(path, hub.commit_of(path, revision, key))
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
            raise JobError(
                f"The model {self} has changed since this run began. If it was only uploaded again, set "
                f"model.revision={now}. For an export, set that in the run's job.yaml. Otherwise restore it first."
            )
        return entries

    @property
    def is_config(self) -> bool:
        return self.revision is None and self.path.partition("?")[0].endswith(".json")

    def config(self, name: str) -> Json | None:
        """A JSON file of the model, or None where there is none. A lone config file answers to `config.json`."""
        try:
            if self.revision:
                data = self._config_from_hub(self.revision, name)
            elif self.is_config and name != "config.json":
                return None
            else:
                data = (Location.parse(self.path) / ("" if self.is_config else name)).read(0, 1 << 22)
            parsed = json.loads(text.decode(data))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, RecursionError) as error:
            raise JobError(f"{name} of the model {self} is not valid JSON ({error}). Correct or replace it.") from None
        return parsed if isinstance(parsed, dict) else None

    def optional_config(self, name: str) -> Json | None:
        """Under HF_HUB_OFFLINE, one that is not on this node is absent, and no error."""
        return None if self.revision and not hub.has(self.path, self.revision, name) else self.config(name)

    def _config_from_hub(self, commit: str, name: str) -> bytes:
        # These two are asked for only to tell the layout, and with no hub to ask, a config at the top tells it.
        flat = hub.is_offline() and hub.is_cached(self.path, commit, "config.json")
        if flat and name in ("model_index.json", "unet/config.json") and not hub.is_cached(self.path, commit, name):
            raise FileNotFoundError(name)
        return hub.fetch(self.path, commit, name).read_bytes()

    def lacks_weights(self, subfolder: str) -> bool:
        if self.revision:
            return False
        names = [entry.path for entry in (Location.parse(self.path) / subfolder).walk()]
        return not any(name.endswith(_WEIGHTS) and "/" not in name for name in names)

    def weights(self, subfolder: str, variants: Sequence[str | None] = layout.VARIANTS) -> Weights | None:
        """The one set of a component's weights that is loaded: of the first of `variants` that it has."""
        if subfolder not in self._weights:
            self._weights[subfolder] = self._choose(subfolder, variants)
        elif self._weights[subfolder] is None and self.revision and hub.is_offline():
            return self._choose(subfolder, variants[:1])  # the driver's node has none, so ranks agree on the default
        return self._weights[subfolder]

    def _choose(self, subfolder: str, variants: Sequence[str | None]) -> Weights | None:
        commit, config = self.revision, layout.within(subfolder, "config.json")
        if commit and not hub.has(self.path, commit, config):
            return None
        candidates = layout.candidates(subfolder, self.config(config) or {}, variants)
        if not commit:
            listed = self._listed(subfolder)
            return next((one for one in candidates if one.name in listed), None)
        # The formats of one variant hold the same numbers, so one that is on this node saves asking for the others.
        first = [one for one in candidates if one.variant == variants[0] and hub.is_cached(self.path, commit, one.name)]
        return next((one for one in first or candidates if hub.has(self.path, commit, one.name)), None)

    def weight_files(self, subfolder: str) -> list[str]:
        """The component's config, and its chosen weights with any index and shards."""
        config, chosen = layout.within(subfolder, "config.json"), self.weights(subfolder)
        if chosen is None:
            return [config]
        if not chosen.name.endswith(".json"):
            return [config, chosen.name]
        if not (shards := layout.shards_in(self.config(chosen.name) or {})):
            raise JobError(f"{chosen.name} of the model {self} is not an index of shards. Download the model again.")
        return [config, chosen.name, *(layout.within(subfolder, name) for name in shards)]

    def small_files(self, subfolder: str) -> list[str]:
        """A component's configs and vocabularies, in a folder or in object storage."""
        return sorted(filter(layout.is_small, self._listed(subfolder)))

    def _listed(self, subfolder: str) -> set[str]:
        entries = (Location.parse(self.path) / subfolder).walk()
        return {layout.within(subfolder, entry.path) for entry in entries if "/" not in entry.path}

    def checksums(self, names: Sequence[str], earlier: Mapping[str, Checksum] = {}) -> dict[str, Checksum]:
        """Of some files in a folder or in object storage. From now on, `load` refuses them if they change."""
        root, known = Location.parse(self.path), {**earlier, **self._checksums}
        found = checksums.of_all({root / name: known.get(name) for name in names})
        for name in names:
            self._checksums.setdefault(name, found[root / name])
        return {name: found[root / name] for name in names}

    def identity(self, subfolders: Sequence[str]) -> str:
        """A digest of some components. Local files count by their content, so a copy of a model shares its cache."""
        if self.revision:
            # Elsewhere the files that are digested decide the variant.
            chosen = {name: self.weights(name) for name in subfolders if not name.startswith("tokenizer")}
            variants = "".join(f" {name}.{one.variant}" for name, one in chosen.items() if one and one.variant)
            return f"{self.path}@{self.revision}/{'+'.join(subfolders)}{variants}"
        digest = hashlib.sha256()
        for name in subfolders:
            folder = Location.parse(self.path) / name
            entries = sorted(one for one in folder.walk() if not one.path.startswith("."))
            sums = self.checksums([layout.within(name, entry.path) for entry in entries if folder.is_local])
            for entry in entries:
                if not folder.is_local:
                    digest.update(ascii((str(folder), entry)).encode())
                elif entry.path == "config.json":  # saving a model again notes its path and the library's version
                    settings = self.config(layout.within(name, "config.json")) or {}
                    kept = {key: one for key, one in settings.items() if not re.match("_|transformers_version", key)}
                    digest.update(json.dumps(kept, sort_keys=True).encode())
                else:
                    digest.update(entry.path.encode() + bytes.fromhex(sums[layout.within(name, entry.path)].content))
        return digest.hexdigest()

    def load(self, cls: type[ModelMixin], subfolder: str, **options: object) -> ModelMixin:
        """`cls.from_pretrained` on one component. Only that component is downloaded, and only once a node."""
        root, what = self.root(), f"Cannot load {subfolder or 'the weights'} of the model {self}"
        if "dtype" not in options and not hasattr(cls, "state_dict"):
            self._provide(subfolder, [], layout.small_names(cls))
        elif chosen := self.weights(subfolder):
            generates = hasattr(cls, "can_generate") and cls.can_generate()
            self._provide(subfolder, self.weight_files(subfolder), ["generation_config.json"] if generates else [])
            options = options | ({"variant": chosen.variant} if chosen.variant else {})
        elif self.revision and hub.is_offline():
            raise JobError(f"{what}: its weights are not on this node, and HF_HUB_OFFLINE is set. Unset it.")
        else:
            raise JobError(f"{what}: it has no file of weights. Download the whole model again, or choose another.")
        try:
            return cls.from_pretrained(str(root), subfolder=subfolder, **options)
        except Exception as error:
            if _OTHER_SHAPE.search(str(error)):
                cause = "its weights have other shapes than its config.json gives"
            elif isinstance(error, OSError | UnpicklingError) or type(error).__name__ == "SafetensorError":
                cause = text.first_line(error).rstrip(".")
            else:
                raise
            raise JobError(f"{what}: {cause}. Restore its files, or download them again.") from None

    def safetensors(self, subfolder: str) -> list[Location]:
        """A component's files of weights, to be read by range, or none if they are of another kind.

        Those in object storage are not copied to this node. The hub's are, once.
        """
        names = [name for name in self.weight_files(subfolder) if not name.endswith(".json")]
        if not (names and all(name.endswith(".safetensors") for name in names)):
            return []
        root = self.root()  # which also refuses a model that has changed in object storage
        if not (self.revision or Location.parse(self.path).is_local):
            return [Location.parse(self.path) / name for name in names]
        self._provide(subfolder, self.weight_files(subfolder))
        return [Location.parse(root / name) for name in names]

    def folder(self, without: Collection[str] = ()) -> Path:
        """The pipeline's configs and one set of its weights, on this node. The parts `without` may be missing."""
        root, index = self.root(), pipeline_index.of(self) or {}
        for part in filter(str.isidentifier, index):
            if part in without or not pipeline_index.is_part(index[part]):
                continue
            if not part.startswith(("safety_checker", "feature_extractor", "image_encoder")):
                self._provide_copy(part)
                continue
            try:
                self._provide_copy(part)
            except Outage as error:  # training never loads these, so they may be all that this node lacks
                log.warning(f"{error.reason} So the export has no {part}. To have it, export again later.")
        return root

    def _provide_copy(self, part: str) -> None:
        if part.startswith(("tokenizer", "scheduler")):
            self._provide(part, [])  # from the hub, they come with their loading
        elif self.weights(part):
            self._provide(part, self.weight_files(part))
        else:
            self._provide(part, [], layout.small_names(object))

    def root(self) -> Path:
        """Where `_provide` puts the files."""
        if self.revision:
            return hub.snapshot(self.path, self.revision)
        root = Location.parse(self.path)
        if root.is_local and not root.exists():
            remedy = "On several nodes, keep the model on the hub, in object storage or on a shared file system"
            raise JobError(f"The node {socket.gethostname()} cannot see the model {self}. {remedy}.")
        return Path(root.path) if root.is_local else copies_folder() / _copy_name(root, self._entries())

    def _provide(self, subfolder: str, needed: Sequence[str], optional: Sequence[str] = ()) -> None:
        """Get a component's files onto this node. `optional` are asked of the hub, as elsewhere they are listed."""
        if commit := self.revision:
            asked = [layout.within(subfolder, name) for name in optional]
            hub.download(self.path, commit, [*needed, *(name for name in asked if hub.has(self.path, commit, name))])
        elif (root := Location.parse(self.path)).is_local:
            self._check_unchanged(subfolder)
        else:
            entries, wanted = self._entries(), {*needed, *self.small_files(subfolder)}
            for entry in entries:
                if entry.path in wanted and ".." not in entry.path.split("/"):
                    local_copy(root / entry.path, f"{_copy_name(root, entries)}/{entry.path}")

    def _check_unchanged(self, subfolder: str) -> None:
        """Or a restarted worker would train on other weights, and cache their outputs as the first ones'."""
        chosen = self._weights.get(subfolder)
        names = self.weight_files(subfolder) if chosen else self.small_files(subfolder)
        for name, now in self.checksums([name for name in names if name in self._checksums]).items():
            if now.content != self._checksums[name].content:
                raise JobError(
                    f"{name} of the model {self} has changed since this command began, or differs on the node "
                    f"{socket.gethostname()}. Restore it, and run the same command again."
                )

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
    return is_stamp(revision) or hub.COMMIT.fullmatch(revision or "") is not None


def _list(root: Location) -> list[Entry]:
    """Without the model card and the like, which may change at will."""
    return sorted(entry for entry in root.walk() if "/" in entry.path or entry.path.endswith((".json", *_WEIGHTS)))


def _stamp(entries: Sequence[Entry]) -> str:
    return f"listing-{hashlib.sha256(ascii([tuple(entry) for entry in entries]).encode()).hexdigest()[:16]}"


def _copy_name(root: Location, entries: list[Entry]) -> str:
    return f"models/{hashlib.sha256(repr((str(root), entries)).encode()).hexdigest()[:32]}"
