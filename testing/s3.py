"""moto's S3 server on loopback, with a delay or an outage on request, and a count of what it sent."""

import functools
import json
import os
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

SECRET = "not-a-real-secret-4711"


class Server:
    def __init__(self, url: str) -> None:
        import boto3

        self.url = url
        self.client = boto3.client("s3", endpoint_url=url)
        self.client.create_bucket(Bucket="bucket")

    def control(self, **settings: Any) -> dict[str, int]:
        """Set `delay` (seconds a request) or `status` (for all replies). Returns, and resets, the counts so far.

        With `part` and `refusals`, that part of an upload gets a 503 so many times.
        """
        with urllib.request.urlopen(f"{self.url}/_control", json.dumps(settings).encode()) as reply:
            counts: dict[str, int] = json.load(reply)
        return counts

    def upload(self, folder: Path, prefix: str) -> str:
        for file in sorted(folder.rglob("*")):
            if file.is_file():
                key = f"{prefix}/{file.relative_to(folder).as_posix()}"
                self.client.put_object(Bucket="bucket", Key=key, Body=file.read_bytes())
        return f"s3://bucket/{prefix}"

    def download(self, prefix: str, folder: Path) -> Path:
        for page in self.client.get_paginator("list_objects_v2").paginate(Bucket="bucket", Prefix=f"{prefix}/"):
            for key in (one["Key"] for one in page.get("Contents", ()) if not one["Key"].endswith("/")):
                (file := folder / key.removeprefix(f"{prefix}/")).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(self.client.get_object(Bucket="bucket", Key=key)["Body"].read())
        return folder


@contextmanager
def server(host: str = "127.0.0.1") -> Iterator[Server]:
    """Inside, s3:// paths lead to a new server, also for processes started there."""
    process = subprocess.Popen(
        [sys.executable, __file__, host], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
    try:
        assert process.stdout is not None
        url = f"http://{host}:{int(process.stdout.readline())}"
        environment = {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": SECRET}
        environment |= {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
        with mock.patch.dict(os.environ, environment):
            yield Server(url)
    finally:
        process.kill()
        process.wait()


def _serve() -> None:
    from moto.s3.models import FakeKey
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    # moto copies a whole object for each range of it, so the last large one is kept.
    value = vars(FakeKey)["value"]
    kept = functools.lru_cache(1)(value.fget)
    getter = value.getter(lambda key: kept(key) if key.contentsize > 64 << 20 else value.fget(key))
    setattr(FakeKey, "value", getter)  # noqa: B010
    s3, lock = create_backend_app("s3"), threading.Lock()
    settings: dict[str, Any] = {}
    counts = {"requests": 0, "bytes": 0, "listings": 0, "parts": 0}

    def application(request: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
        if request["PATH_INFO"] == "/_control":
            settings.clear()
            settings.update(json.loads(request["wsgi.input"].read(int(request["CONTENT_LENGTH"]))))
            respond("200 OK", [])
            reply = json.dumps(counts).encode()
            counts.update(dict.fromkeys(counts, 0))
            return [reply]
        time.sleep(settings.get("delay", 0))
        if status := settings.get("status"):
            respond(f"{status} Refused", [("Content-Length", "0")])
            return []
        if f"partNumber={settings.get('part')}&" in f"{request['QUERY_STRING']}&" and settings["refusals"]:
            settings["refusals"] -= 1
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or -1))
            respond("503 Slow Down", [("Content-Length", "0")])
            return []
        with lock:  # moto's objects are not safe to read from two threads
            body = b"".join(s3(request, respond))
            counts["requests"] += 1
            counts["parts"] += "partNumber=" in request["QUERY_STRING"]
            counts["bytes"] += len(body)
            counts["listings"] += (
                "list-type" in request["QUERY_STRING"] and "max-keys=1&" not in request["QUERY_STRING"]
            )
        return [body]

    listening = make_server(sys.argv[1], 0, application, threaded=True)
    listening.socket.listen(1024)
    print(listening.server_port, flush=True)
    listening.serve_forever()


if __name__ == "__main__":
    _serve()
