"""The garbage collector's threshold in the private Ray's processes, once their imports are over."""

import gc
import runpy
from unittest import mock

import pytest

from orchestrator.stream.scheduler import _OBJECTS_BETWEEN_COLLECTIONS


@pytest.mark.parametrize("own", [None, _OBJECTS_BETWEEN_COLLECTIONS])
def test_the_usual_threshold_returns_unless_the_process_has_set_its_own(own):
    before = gc.get_threshold()
    try:
        gc.set_threshold(700)
        with mock.patch("threading.Timer") as timer:
            runpy.run_module("orchestrator.cluster.preloaded")
        assert gc.get_threshold()[0] > 700
        if own:
            gc.set_threshold(own)
        _, restore, arguments = timer.call_args.args
        restore(*arguments)
        assert gc.get_threshold()[0] == (own or 700)
    finally:
        gc.set_threshold(*before)
