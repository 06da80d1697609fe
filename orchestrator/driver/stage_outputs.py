"""Where a run keeps what its model stages return, and which refusals it takes over from earlier runs.

The refusals shape the batches, so a run keeps those that it began with, whatever is added to the cache later.
"""

import functools
import json
import tempfile
from dataclasses import replace

from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.model_stages import outputs, store
from orchestrator.loading.model_stages.duplicates import Duplicates
from orchestrator.loading.model_stages.keys import OutputKeys
from orchestrator.logs import log
from orchestrator.runfolder import RunFolder, stored
from orchestrator.storage import Location
from orchestrator.text import count


@functools.cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="orchestrator-stages-", ignore_cleanup_errors=True)


def folders_of(job: Job | None, own: Location | None = None) -> list[Location]:
    """`StreamConfig.outputs`. `own` is for those that may not go to the cache. Unset, it ends with this process."""
    own = own or Location.parse(_temporary().name)
    if not (job and job.cache.enabled and job.cache.path):
        return [own]
    shared = Location.parse(job.cache.path, job.data.outage_seconds) / "stages"
    return [own, shared] if job.cache.write == "never" else [shared, own]


def opened(stream: StreamConfig, job: Job, folder: RunFolder, resume: bool) -> StreamConfig:
    if not stream.stages.models:
        return stream
    stream = replace(stream, outputs=folders_of(job, folder.stages))
    if not _filters(stream):
        return stream
    has_begun = resume and folder.is_run()
    has_trained = has_begun and bool(folder.checkpoints.steps())
    filters, refused = _read(folder) if has_begun else (None, frozenset[bytes]())
    if has_trained and filters is None:
        log.warning(f"{folder.refused} is gone or damaged, so samples that it left out now leave empty rows.")
    if not has_trained and filters != _filters(stream) and (refused := _refused_so_far(stream)):
        log.info(f"The filters have refused {count(len(refused), 'sample')} before. Those get no place in a batch.")
    return replace(stream, refused=refused)


def store_refused(stream: StreamConfig, folder: RunFolder) -> None:
    if filters := _filters(stream):
        content = {"format_version": 1, "filters": filters, "refused": sorted(key.hex() for key in stream.refused)}
        folder.refused.write(json.dumps(content).encode())


def _filters(stream: StreamConfig) -> list[list[object]]:
    """All that decides what a refusal means."""
    keys = OutputKeys(stream)
    return [
        [folder, call.stage.min_score, call.stage.max_similarity and [call.stage.max_similarity, stream.listing.key]]
        for call, folder in zip(keys.calls, keys.folders, strict=True)
        if call.kind == "filter"
    ]


def _read(folder: RunFolder) -> tuple[object, frozenset[bytes]]:
    try:
        content = json.loads(stored.read(folder.refused) or b"")
        return content["filters"], frozenset(map(bytes.fromhex, content["refused"]))
    except (ValueError, KeyError, TypeError):
        return None, frozenset()


def _refused_so_far(stream: StreamConfig) -> frozenset[bytes]:
    keys, kept, refused = OutputKeys(stream), store.OutputStore(stream.outputs), set[bytes]()
    try:
        for at, (call, folder) in enumerate(zip(keys.calls, keys.folders, strict=True)):
            if (call.stage.variants or 1) > 1:  # later filters may refuse one variant of a sample, and keep another
                break
            if call.stage.max_similarity is not None:
                refused |= Duplicates(stream, kept, at).refused
            elif call.kind == "filter":
                refused |= {key for key, output in kept[folder].items() if outputs.refuses(call, output)}
    except OSError as error:
        raise JobError(f"The stages' outputs in {kept.root} cannot be read ({error}). Move cache.path.") from None
    return frozenset(refused)
