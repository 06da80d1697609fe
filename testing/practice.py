"""What the manual's walks need without a GPU, a cluster or a bucket: `python -m testing.practice lora|cluster`."""

import argparse
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.models.catalog import quiet_libraries
from testing import clusters, datasets_on_disk, s3

PHOTOGRAPHS, PICTURES, TARS = 30, 48, 4
_WORKER = "RayTrainWorker"
# A killed node is noticed in seconds, and no process reports for charts that nobody opens.
_OF_RAY = {"RAY_health_check_period_ms": "500", "RAY_enable_metrics_collection": "false"}
_OF_THE_BUCKET = ["AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"]
_OF_THE_BUCKET += ["AWS_EC2_METADATA_DISABLED"]


def lora(folder: Path) -> None:
    """Thirty captioned pictures in `photos`, and a model in `tiny-sdxl`."""
    photos, model = folder / "photos", folder / "tiny-sdxl"
    for place in (photos, model):
        if place.exists():
            raise FileExistsError(f"{place} exists. Move it away, or go on with it.")
    from testing import families

    families.tiny("sdxl", model)
    photos.mkdir()
    pictures = datasets_on_disk.photographs(PHOTOGRAPHS, [(640, 480), (480, 640), (512, 512)])
    for number, (jpeg, _) in enumerate(pictures):
        (photos / f"{number:02d}.jpg").write_bytes(jpeg)
        (photos / f"{number:02d}.txt").write_text(f"a dog {number}")  # the tiny tokenizer holds 14 letters


@contextmanager
def cluster(folder: Path) -> Iterator[clusters.Cluster]:
    """A bucket with tars and a model, and a head with two nodes. `practice.env` in the folder leads to both."""
    from testing import models

    with s3.server() as store, clusters.cluster(**_OF_RAY) as made:
        pictures = datasets_on_disk.photographs(PICTURES, [(64, 64)])
        items = [(jpeg, f"picture {number}") for number, (jpeg, _) in enumerate(pictures)]
        store.upload(datasets_on_disk.tars(made.folder / "tars", items, PICTURES // TARS), "pictures")
        store.upload(models.one_attention(made.folder / "model"), "tiny-sd")
        made.head(jobs=True)
        for _ in range(2):
            made.add(1)
        variables = {name: made.environment[name] for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")}
        variables |= {name: os.environ[name] for name in _OF_THE_BUCKET}
        variables["RAY_API_SERVER_ADDRESS"] = f"http://127.0.0.1:{made.dashboard}"
        file = folder / "practice.env"
        file.touch(0o600)
        file.write_text("".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()))
        try:
            yield made
        finally:
            file.unlink(missing_ok=True)


def lose_a_node(made: clusters.Cluster) -> bool:
    """Kill the node that has no worker, if the other has one."""
    _, *nodes = (node for node in made.nodes.values() if node.process.poll() is None)
    others = [node for node in nodes if not node.titled(_WORKER)]
    if (len(nodes), len(others)) != (2, 1):
        return False
    others[0].kill()
    return True


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m testing.practice", description=__doc__)
    parser.add_argument("walk", choices=["lora", "cluster"])
    walk = parser.parse_args().walk
    quiet_libraries()
    if walk == "lora":
        try:
            lora(Path())
        except FileExistsError as error:
            sys.exit(f"Error: {error}")
        print("Wrote photos/ and tiny-sdxl/.")
        return
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with suppress(KeyboardInterrupt), cluster(Path()) as made:
        print("Ready. Run 'source practice.env' in another terminal. Enter kills a node, Ctrl-C ends all.", flush=True)
        for _ in sys.stdin:
            print("A node is gone." if lose_a_node(made) else "That needs both nodes, and a run on one.", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
