"""Imported first by each worker process of the private Ray.

These processes begin with seconds of imports, a fifth of which would go to looking for garbage. Afterwards garbage may
hold images or weights, so the usual threshold returns, unless the process has set its own, as the scheduler does.
"""

import gc
import threading

_SECONDS = 5
_WHILE_IMPORTING = 40_000  # not the scheduler's number, so that the two can be told apart


def _restore(usual: int) -> None:
    if gc.get_threshold()[0] == _WHILE_IMPORTING:
        gc.set_threshold(usual)


_timer = threading.Timer(_SECONDS, _restore, [gc.get_threshold()[0]])
_timer.daemon = True
_timer.start()
gc.set_threshold(_WHILE_IMPORTING)
