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
from orchestrator.loading.model_stages.keys import Inputs, OutputKeys, Refusals
from orchestrator.logs import log
from orchestrator.runfolder import RunFolder, stored
from orchestrator.storage import Location
from orchestrator.text import count

FORMAT_VERSION = 1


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
    if not stream.stages.refuses_late:
        return stream
    keys, has_begun = OutputKeys(stream.stages, stream.data), resume and folder.is_run()
    thresholds = [[call.stage.min_score, call.stage.max_similarity] for call in keys.calls]
    none = Refusals(keys.inputs, thresholds, stream.listing.key, [info.root for info in stream.listing.datasets])
    earlier = _read(folder.refused) if has_begun else None
    if has_begun and folder.checkpoints.steps():
        if earlier is None:
            log.warning(f"{folder.refused} is gone or damaged, so samples that it left out now leave empty rows.")
        return replace(stream, refused=earlier or none)
    if earlier and replace(earlier, keys=frozenset()) == none:  # it was killed before its first checkpoint
        return replace(stream, refused=earlier)
    if refused := _refused_so_far(stream, keys):
        log.info(f"The cache holds {count(len(refused), 'refusal')} by the filters. Those get no place in a batch.")
    return replace(stream, refused=replace(none, keys=refused))


def first_refused(stream: StreamConfig, file: Location) -> Refusals | None:
    """For runs that begin at different times: those in the file, or else the stream's, which are then stored there."""
    now, earlier = stream.refused, stream.refused and _read(file)
    if now and earlier and (earlier.stages, earlier.thresholds) == (now.stages, now.thresholds):
        return replace(now, keys=earlier.keys)
    store_refused(stream, file)
    return now


def store_refused(stream: StreamConfig, file: Location) -> None:
    if refused := stream.refused:
        content = vars(refused) | {"format_version": FORMAT_VERSION, "keys": sorted(key.hex() for key in refused.keys)}
        file.write(json.dumps(content).encode())


def _read(file: Location) -> Refusals | None:
    try:
        content = json.loads(stored.read(file) or b"")
        stages, keys = [Inputs(*one) for one in content["stages"]], frozenset(map(bytes.fromhex, content["keys"]))
        return Refusals(stages, content["thresholds"], content["listing"], content["roots"], keys)
    except (ValueError, KeyError, TypeError):
        return None


def _refused_so_far(stream: StreamConfig, keys: OutputKeys) -> frozenset[bytes]:
    kept, refused = store.OutputStore(stream.outputs), set[bytes]()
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
