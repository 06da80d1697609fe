"""Make a Ray cluster of plain hosts, and run a command on it. Start this on each of them, in any order:

    python jobs/start_cluster.py --head 10.0.0.1 --nodes 2 -- orchestrator train jobs/sd15-lora.yaml

The host that has the head's address waits for the others, runs the command, and ends the cluster with the command's
exit status. Without a command it stays until it is stopped. It passes SIGTERM, SIGUSR1 and Ctrl-C on to the command,
and waits for its checkpoint. Other options, such as --num-cpus=8, go to this host's `ray start`.
"""

import argparse
import errno
import ipaddress
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.cluster.connection import joined
from orchestrator.cluster.interface import address_towards, interface_with
from orchestrator.cluster.processes import RayProcesses
from orchestrator.errors import JobError
from orchestrator.lazy import ray


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--head", required=True, help="The head's address or name.")
    parser.add_argument("--nodes", type=int, required=True, help="How many hosts there are, with the head.")
    parser.add_argument("--port", type=int, default=6379)
    parser.add_argument("--wait-seconds", type=float, default=600, help="For the other hosts. Default: 600.")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    (given, options), command = parser.parse_known_args(sys.argv[1:end]), sys.argv[end + 1 :]

    os.environ.update(RAY_AUTH_MODE="token", RAY_USAGE_STATS_ENABLED="0", PYTHONUNBUFFERED="1")
    token = Path(os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")).expanduser()
    if not os.environ.get("RAY_AUTH_TOKEN") and not token.exists():
        raise JobError(f"There is no token. Run 'ray get-auth-token --generate', and copy {token} to every host.")
    try:
        head, own = socket.gethostbyname(given.head), address_towards(given.head)
    except OSError as error:
        raise JobError(f"There is no way to {given.head} ({error}). Correct --head.") from None
    if (is_loopback := ipaddress.ip_address(head).is_loopback) and given.nodes > 1:
        raise JobError(f"Here {given.head} is {head}, which other hosts cannot reach. Give --head as an address.")
    address, deadline = f"{head}:{given.port}", time.monotonic() + given.wait_seconds

    def wait(done: Callable[[], object], problem: Callable[[], str]) -> None:
        while not done():
            if time.monotonic() > deadline:
                raise JobError(f"After {given.wait_seconds:g} s, {problem()}, or raise --wait-seconds.")
            time.sleep(0.5)

    def knock() -> int:
        with socket.socket() as probe:
            probe.settimeout(5)
            return probe.connect_ex((head, given.port))

    on_signals(lambda number: sys.exit(128 + number))
    if not is_loopback and not interface_with(head):
        wait(lambda: knock() == 0, lambda: f"no head answers at {address}. Start it, open the firewall")
        with node([f"--address={address}", f"--node-ip-address={own}", *options], wait) as runs:
            print(f"{own} has joined {address}.", flush=True)
            while knock() != errno.ECONNREFUSED and runs():  # Ray takes a minute to notice that the head has ended
                time.sleep(2)
        return 0

    if knock() == 0:
        raise JobError(f"{address} is in use. End what listens there, or give every host another --port.")
    own_options = ["--head", f"--port={given.port}", f"--node-ip-address={head}", "--dashboard-host=127.0.0.1"]
    with node([*own_options, *options], wait) as runs:
        with joined(address):
            wait(
                lambda: runs() and len(present()) >= given.nodes,
                lambda: f"of {given.nodes} hosts only {', '.join(present())} joined. See the others' output",
            )
        print(f"The cluster is ready: RAY_ADDRESS={address}", flush=True)
        on_signals(lambda number: sys.exit(128 + number))  # ray.init has replaced the handler
        while not command and runs():
            time.sleep(1)
        process = subprocess.Popen(command, env=os.environ | {"RAY_ADDRESS": address}, start_new_session=True)
        on_signals(lambda number: process.send_signal(number if number == signal.SIGINT else signal.SIGTERM))
        return status if (status := process.wait()) >= 0 else 128 - status


def present() -> list[str]:
    return [one["NodeManagerAddress"] for one in ray.nodes() if one["Alive"]]


@contextmanager
def node(options: list[str], wait: Callable[..., None]) -> Iterator[Callable[[], bool]]:
    """Yields a function that raises once the node has ended. `ray stop` would end other clusters on the host too."""
    any_ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    start = [str(Path(sys.executable).with_name("ray")), "start", "--block", *any_ports, *options]
    processes = RayProcesses()
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)

        def runs() -> bool:
            if process.poll() is not None:
                raise JobError(f"Ray ended on {socket.gethostname()}. It said:\n{log.read_text()[-3000:]}")
            return True

        try:
            with processes.starting():  # in its own session, so that it outlives Ctrl-C until the checkpoint is written
                environment = os.environ | processes.environment
                process = subprocess.Popen(start, env=environment, stdout=file, stderr=file, start_new_session=True)
            wait(
                lambda: runs() and "Ray runtime started" in log.read_text(),
                lambda: "Ray has not started. Check that all hosts have the same token",
            )
            yield runs
        finally:
            on_signals(lambda number: None)
            processes.note_children()
            processes.end()


def on_signals(action: Callable[[int], object]) -> None:
    for one in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        if one != signal.SIGHUP or signal.getsignal(one) != signal.SIG_IGN:  # as under nohup
            signal.signal(one, lambda number, _: action(number))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (JobError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
