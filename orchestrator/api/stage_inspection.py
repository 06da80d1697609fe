"""What `inspect` shows of the model stages, and the caption files that it writes."""

import re
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from os.path import basename
from pathlib import Path, PurePosixPath
from typing import Any

from orchestrator.errors import JobError
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.model_stages.lookahead import LocalPools, ModelStages, Staged
from orchestrator.loading.model_stages.work import Chunk
from orchestrator.logs import log
from orchestrator.runfolder import JsonObject
from orchestrator.runfolder.folder import make_folder
from orchestrator.schedule import BatchSpec
from orchestrator.sources.base import ImageRef
from orchestrator.sources.formats import caption_files
from orchestrator.sources.formats.paths import is_image_or_video
from orchestrator.sources.reader import Reader
from orchestrator.text import count

_SECONDS_BETWEEN_LINES = 10
_EXAMPLES = 3


class StageInspection:
    def __init__(self, config: StreamConfig, reader: Reader, runs: bool) -> None:
        """Unless it `runs` the stages, it shows only the outputs that are kept."""
        self._calls, self._runs = config.stages.models, runs
        self._stages = ModelStages(config, reader, LocalPools(config, reader, self._progress) if runs else None)
        self._seen: dict[str, Staged] = {}
        self._done, self._said_at = 0, time.monotonic()
        self._outputs, self._refused = Counter[int](), Counter[int]()
        self._numbers, self._examples = defaultdict[int, list[float]](list), defaultdict[int, list[str]](list)

    def applied(self, batches: Sequence[BatchSpec]) -> list[BatchSpec]:
        """In the order of training, which decides which of two duplicates stays."""
        done = []
        for batch, staged in self._stages.run((batch, [batch]) for batch in batches):
            for one in staged:
                self._seen.setdefault(one.draw.sample.id, one)
            done.append(batch._replace(draws=list(map(self._stages.applied, staged))))
        return done

    def row(self, sample: str) -> list[JsonObject]:
        """For each stage that has an output for it."""
        found: list[JsonObject] = []
        if (one := self._seen.pop(sample, None)) is None:
            return found
        for at, output in sorted(one.outputs.items()):
            if self._calls[at].runs_again:
                continue
            call, refused = self._calls[at], one.refused_by == at
            shown: Any = str(output.path) if isinstance(output, ImageRef) else output
            shown = (one.original if refused else None) if call.stage.max_similarity else shown
            found.append({"stage": call.name, "kind": call.kind, "output": shown, "refused": refused})
            self._outputs[at], self._refused[at] = self._outputs[at] + 1, self._refused[at] + refused
            self._numbers[at] += [output] if isinstance(output, float) else []
            if (refused or call.kind == "caption") and len(self._examples[at]) < _EXAMPLES:
                what = f"is like {shown}" if call.stage.max_similarity else "is refused" if refused else ""
                value = f" at {shown:.3g}" if isinstance(shown, float) else ""
                self._examples[at].append(f"{sample} {what}{value}" if what else f"{sample}: {shown[:200]}")
        return found

    def report(self) -> Iterator[str]:
        yield "Model stages:"
        for at, call in enumerate(self._calls):
            if call.runs_again:
                continue
            done = self._outputs[at]
            line = f"made {count(done, 'control image' if call.kind == 'control' else call.kind)}"
            line = f"refused {self._refused[at]:,} of {done:,}" if call.kind == "filter" else line
            if numbers := self._numbers[at]:
                line += f"; from {min(numbers):.3g} to {max(numbers):.3g}, median {statistics.median(numbers):.3g}"
            yield f"  {basename(call.name)} {line}"
            yield from (f"    {example}" for example in self._examples[at])
        if not self._runs:
            yield "  Only the outputs that are kept are shown. --list runs the stages on the other samples."

    def _progress(self, chunk: Chunk) -> None:
        self._done += len(chunk.items)
        if time.monotonic() - self._said_at > _SECONDS_BETWEEN_LINES:
            self._said_at = time.monotonic()
            log.info(f"Running the model stages in this process: {count(self._done, 'sample')} so far.")


class CaptionFiles:
    """A text file for each sample, under the name that it would have beside its image."""

    def __init__(self, folder: Path, config: StreamConfig) -> None:
        if not any(stage.caption for stage in config.data.stages):
            raise JobError("--captions-to writes what a caption stage makes, and data.stages has none. Add one.")
        self._folder, self._captions = make_folder(folder.expanduser()), dict[str, str]()
        self._written, self._differing = 0, list[str]()

    def add(self, sample: str, caption: str) -> None:
        self._captions[sample] = caption

    def write(self) -> None:
        """A file that is there may have been edited, and stays."""
        for sample, name in _file_names(self._captions).items():
            file, content = self._folder / name, f"{self._captions[sample]}\n".encode(errors="replace")
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                with file.open("xb") as opened:
                    self._written += bool(opened.write(content))
            except FileExistsError:
                self._differing += [] if file.is_file() and file.read_bytes() == content else [name]
            except OSError as error:
                raise JobError(f"Cannot write {file} ({error.strerror}). Choose another folder.") from None

    def report(self) -> Iterator[str]:
        yield f"Wrote {count(self._written, 'caption')} to {self._folder}."
        if self._differing:
            yield (
                f"Left {count(len(self._differing), 'file')} there that held another caption, such as "
                f"{self._differing[0]}. To replace them, delete them first."
            )


def _file_names(samples: Mapping[str, str]) -> dict[str, str]:
    """Ids may be addresses, or lead out of a folder. Where two images differ only in their suffix, it stays."""
    paths = {}
    for sample in samples:
        parts = [re.sub(r'[\\:*?"<>|\x00-\x1f]', "_", part) for part in sample.split("/") if part.strip(".")]
        paths[sample] = PurePosixPath(*(part.encode(errors="replace")[-200:].decode(errors="ignore") for part in parts))
    stems = {one: str(path.with_suffix("") if is_image_or_video(path.suffix) else path) for one, path in paths.items()}
    shared, taken, names = Counter(map(str.casefold, stems.values())), Counter[str](), {}
    for sample, stem in stems.items():
        name = stem if shared[stem.casefold()] == 1 else str(paths[sample])
        taken[name.casefold()] += 1
        number = f"-{taken[name.casefold()]}" if taken[name.casefold()] > 1 else ""
        names[sample] = f"{name}{number}{caption_files.TEXT_SUFFIXES[0]}"
    return names
