import logging
from concurrent.futures import ThreadPoolExecutor

from orchestrator.logs import log, shown_by


def test_a_message_is_shown_in_its_own_thread_whatever_the_program_sets(monkeypatch):
    monkeypatch.setattr(logging, "logThreads", False)
    monkeypatch.setattr(logging.root.manager, "disable", logging.CRITICAL)
    own, every = [], []
    with shown_by(own.append), shown_by(every.append, all_threads=True), ThreadPoolExecutor() as threads:
        log.info("100% here")
        threads.submit(log.info, "there").result()
    assert (own, every) == (["100% here"], ["100% here", "there"])
