"""When `orchestrator cache` starts its actors again, and what an isolated decoder imports."""

import os
import sys
from types import SimpleNamespace

from orchestrator.api import caching
from orchestrator.schedule import Skip
from orchestrator.sources.images import isolation


def test_patience_grows_with_each_restart_until_a_file_is_found_to_hang(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(caching, "time", clock)
    patience = caching.Patience(180)

    def restart_after(stages=0):
        for waited in range(1, 10_000):
            clock.now += 1
            patience.since = clock.now if waited <= stages else patience.since
            if patience.runs_out(waited):
                return waited
        return None

    assert restart_after() == 181
    patience.note(SimpleNamespace(skipped=[Skip("a.mp4", "the video is cut off")]))
    assert restart_after() == 481
    patience.note(SimpleNamespace(skipped=[Skip("b.jpg", isolation.HANGS)]))
    assert restart_after(stages=1000) == 1181


def test_an_isolated_process_imports_nothing_from_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "queue.py").write_text("raise SystemExit")
    monkeypatch.setattr(sys, "path", [os.path.abspath(one) for one in sys.path])
    monkeypatch.chdir(tmp_path)
    with isolation.Isolated() as isolated:
        assert isolated(abs, -1) == 1
