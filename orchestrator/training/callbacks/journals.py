"""The run's JSON Lines files. Rank 0 writes them, and every rank keeps the lines that are not safely stored yet."""

from collections import deque

from orchestrator.runfolder import Journal, RunFolder
from orchestrator.runfolder.journal import Line, read_lines
from orchestrator.training.config import WorkerConfig

_IDENTITIES = {"metrics": "step", "skipped": "id", "not_utf8": "file"}


class Journals:
    def __init__(self, config: WorkerConfig, writes: bool, has_peers: bool) -> None:
        self._folder, self._writes, self._has_peers = config.folder, writes, has_peers
        self._last = config.cursor.step if config.checkpoint else -1
        self._open: dict[str, Journal] = {}
        self._recent = deque[tuple[int, str, Line]]()
        for name in ("metrics", "skipped") if writes else ():
            self._journal(name)

    def _journal(self, name: str) -> Journal:
        if name not in self._open:
            self._open[name] = Journal(getattr(self._folder, name), self.is_kept)
        return self._open[name]

    def is_kept(self, line: Line) -> bool:
        """Of an earlier launch's lines. What was skipped after the checkpoint may have been mended since."""
        return line.get("step", 0) <= self._last

    def add(self, name: str, line: Line, step: int) -> None:
        if self._writes:
            self._journal(name).add(line)
        if self._has_peers:
            self._recent.append((step, name, line))

    def join_last(self, step: int) -> None:
        """What was added to the metrics of the step that this launch carries on from goes into that step's line."""
        if self._writes:
            self._open.pop("metrics").close()
            self._open["metrics"] = Journal(self._folder.metrics, lambda line: line["step"] <= step)

    def forget(self, step: int) -> None:
        """Rank 0 has stored the lines up to this step's."""
        while self._recent and self._recent[0][0] <= step:
            self._recent.popleft()

    def recent(self, name: str) -> list[Line]:
        """Those that rank 0 is not known to have stored."""
        return [line for _, file, line in self._recent if file == name]

    def complete(self, folder: RunFolder, step: int) -> None:
        """Once no rank writes: the files end at this step, with no gap."""
        for name, key in _IDENTITIES.items():
            location = getattr(folder, name)
            known = {line[key] for line in read_lines(location) if line.get("step", 0) <= step}
            lacking = [line for line in self.recent(name) if line[key] not in known]
            if lacking or location.exists():
                Journal(location, lambda line: line.get("step", 0) <= step, lacking).close()

    def save(self) -> None:
        for journal in list(self._open.values()):  # the loop's thread may add one meanwhile
            journal.save()

    def close(self) -> None:
        journals, self._open, self._writes = self._open, {}, False
        for journal in journals.values():
            journal.close()
