"""The port on which the private Ray serves its metrics, for a user who asks for them."""

import os
import socket

from orchestrator.errors import JobError

VARIABLE = "ORCHESTRATOR_METRICS_PORT"


def metrics_port() -> int | None:
    """It is tried here, because Ray would start without its endpoint, and say so only in a log."""
    if not (text := os.environ.get(VARIABLE)):
        return None
    try:
        if not 0 < (port := int(text)) < 1 << 16:
            raise ValueError
        socket.create_server(("127.0.0.1", port)).close()
    except ValueError:
        raise JobError(f"{VARIABLE} is {text!r}. Set it to a port from 1 to 65535, or unset it.") from None
    except OSError as error:
        raise JobError(f"{VARIABLE}={port} cannot be used ({os.strerror(error.errno or 0)}). Choose another.") from None
    return port
