"""Imported first by each worker process of the private Ray.

These processes begin with seconds of imports, a fifth of which would go to looking for garbage. Afterwards garbage may
hold images or weights, so the usual thresholds return.
"""

import gc
import threading

_SECONDS = 5

_restore = threading.Timer(_SECONDS, gc.set_threshold, gc.get_threshold())
_restore.daemon = True
_restore.start()
gc.set_threshold(50_000)
