"""`model/`, the exported result. A manifest beside it tells whether it is still as it was written."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.full_disk import explaining_full_disk
from orchestrator.logs import log
from orchestrator.models.io.expert_files import EVERY_NAME
from orchestrator.models.io.pipeline_index import is_part
from orchestrator.runfolder import card, stored
from orchestrator.runfolder.folder import RunFolder, follow_umask, write_json
from orchestrator.runfolder.moves import made
from orchestrator.storage import Location

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


@contextmanager
def new_model(folder: RunFolder) -> Iterator[Path]:
    """A local folder to export into. It replaces `model/` only when the context ends well."""
    local, partial = folder.location.is_local, folder.location / ".model.partial"
    with explaining_full_disk(folder.model if local else f"the model in {tempfile.gettempdir()} (TMPDIR)"):
        if local:
            partial.remove()
        new = made(partial) if local else Path(tempfile.mkdtemp())
        try:
            yield new
            follow_umask(new)
            files = {file.relative_to(new).as_posix(): file for file in sorted(new.rglob("*")) if file.is_file()}
            # The card is the user's to edit or delete, so the manifest leaves it out.
            digests = {name: stored.sha256(Location.parse(one)) for name, one in files.items() if name != card.FILE}
            write_json(folder.model_manifest, digests)  # first, so that a half-replaced model does not pass for whole
            if card.FILE in files and card.is_edited(stored.read(folder.model / card.FILE)):
                log.info(f"{folder.model / card.FILE} was edited, so it stays. It may describe an earlier step.")
                del files[card.FILE]
            for name, file in files.items():  # one by one, so that whatever the user has added to the folder stays
                if local:
                    file.replace(made((folder.model / name).parent) / file.name)
                else:
                    (folder.model / name).upload(file)
        finally:
            shutil.rmtree(new, ignore_errors=True)


@contextmanager
def on_disk(folder: RunFolder) -> Iterator[Path]:
    if folder.location.is_local:
        yield Path(folder.model.path)
        return
    with tempfile.TemporaryDirectory() as scratch:
        with explaining_full_disk(f"the model in {tempfile.gettempdir()} (TMPDIR)"):
            for entry in folder.model.walk():
                if ".." not in entry.path.split("/"):
                    (folder.model / entry.path).download(Path(scratch, entry.path))
        yield Path(scratch)


def damage(folder: RunFolder) -> str | None:
    """A sentence on what is wrong with it, if anything is."""
    if not folder.model.exists():
        return f"{folder.model} is missing."
    digests = None
    with suppress(stored.Damaged):
        digests = stored.read_json(folder.model_manifest, dict[str, str])
    reason = stored.mismatch(folder.model, digests) if digests else next(_flaws(folder.model), None)
    return reason and f"{folder.model} is damaged ({reason})."


def _flaws(model: Location) -> Iterator[str]:
    """What shows without a manifest, which earlier versions did not write: files that are missing or cut off."""
    sizes = {entry.path: entry.size for entry in model.walk() if not entry.path.rpartition("/")[2].startswith(".")}
    sizes.pop(card.FILE, None)
    for name, size in sizes.items():
        try:
            if name.endswith(".json"):
                stored.parsed(stored.read(model / name) or b"")
            elif name.endswith(".safetensors") and _stated_size(model / name) != size:
                yield f"{name} is cut off"
        except (ValueError, KeyError, TypeError, IndexError):
            yield f"{name} cannot be read"

    def lacking(part: str) -> Iterator[str]:
        """Of a folder that diffusers or transformers saved."""
        own = [name for name in sizes if name.rpartition("/")[0] == part]
        weights = any(name.endswith((".safetensors", ".bin")) for name in own)
        if not any(name.endswith("config.json") for name in own):
            yield f"{part or 'it'} has no config"
        elif f"{part}/config.json".lstrip("/") in own and not weights:
            yield f"{part or 'it'} has no weights"
        elif part.startswith("tokenizer") and len(own) == 1:
            yield f"{part} has no vocabulary"

    if "model_index.json" in sizes:
        index = stored.parsed((model / "model_index.json").read())
        parts = [part for part, one in index.items() if is_part(one)]
        yield from (flaw for part in parts for flaw in lacking(part)) if parts else ["model_index.json names no part"]
    elif any(name.endswith("/config.json") for name in sizes):
        yield "model_index.json is missing"
    elif not sizes.keys() & set(EVERY_NAME):
        yield from lacking("") if sizes else ["it is empty"]


def _stated_size(file: Location) -> int:
    """Of a safetensors file, by its header."""
    length = int.from_bytes(file.read(0, 8), "little")
    header = stored.parsed(file.read(8, min(length, _MAX_HEADER_BYTES)))
    return 8 + length + max(one["data_offsets"][1] for name, one in header.items() if name != "__metadata__")
