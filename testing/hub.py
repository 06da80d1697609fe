"""A stand-in for the Hugging Face Hub on loopback, which counts requests and fails when asked to."""

import hashlib
import http.server
import json
import re
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock
from urllib.parse import unquote

COMMIT = "c" * 40
_API = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/(?:datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.*)")


def _answer(request):
    server = request.server
    path, _, query = request.path.partition("?")
    api, file = _API.fullmatch(path), _FILE.fullmatch(path)
    server.requests.append(("API" if api else request.command, unquote(file[3] if file else path)))
    if failure := server.failure(*server.requests[-1]):
        return (*failure, b"") if isinstance(failure, tuple) else (failure, {}, b"")
    if not (match := api or file) or (folder := server.repositories.get(match[1])) is None:
        return 401, {"X-Error-Code": "RepoNotFound"}, b""
    headers = {"X-Repo-Commit": server.commit}
    if not (place := folder / unquote(file[3] if file else api[4] or "")).exists():
        return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
    if api:
        found = place.iterdir() if api[2] == "tree" and "recursive=true" not in query.lower() else place.rglob("*")
        entries = [_entry(one, folder) for one in sorted(found)]
        siblings = [{"rfilename": one["path"]} for one in entries if one["type"] == "file"]
        info = {"id": match[1], "sha": server.commit, "siblings": siblings}
        return 200, {}, json.dumps(entries if api[2] == "tree" else info).encode()
    data = place.read_bytes()
    headers["ETag"] = hashlib.sha1(data).hexdigest()
    if not (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))):
        return 200, headers, data
    first, end = int(asked[1]), int(asked[2] or len(data)) + 1
    return (206, headers, data[first:end]) if first < len(data) else (416, {}, b"")


def _entry(path, folder):
    data = path.read_bytes() if path.is_file() else b""
    kind = "file" if path.is_file() else "directory"
    return {
        "type": kind,
        "path": str(path.relative_to(folder)),
        "size": len(data),
        "oid": hashlib.sha1(data).hexdigest(),
    }


class Loopback(http.server.ThreadingHTTPServer):
    """It serves while it is a context. `answer(request)` gives the status, the headers and the body."""

    request_queue_size = 128

    def __init__(self, answer):
        class Handler(http.server.BaseHTTPRequestHandler):
            def reply(self):
                status, headers, body = answer(self)
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(body)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(body)

            do_GET = do_HEAD = do_PUT = reply

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Server(Loopback):
    """`repositories` maps names to folders. `failure(method, name)` may give a status, or one with headers."""

    def __init__(self, home):
        super().__init__(_answer)
        self.home, self.commit, self.repositories, self.requests = home, COMMIT, {}, []
        self.failure = lambda method, name: None

    def taken(self, method):
        return [name for one, name in self.requests if one == method]

    def new_process(self):
        from huggingface_hub import HfFileSystem

        from orchestrator.storage import location

        HfFileSystem.clear_instance_cache()
        location._connect.cache_clear()
        self.requests.clear()

    def new_node(self, name):
        from huggingface_hub import constants

        constants.HF_HUB_CACHE = str(self.home / name)
        self.new_process()


@contextmanager
def server(home):
    """Inside, this process takes it for the hub, keeps its downloads in `home`, and retries without pausing."""
    from huggingface_hub import constants
    from huggingface_hub.utils import _http

    from orchestrator.models.io import hub

    with Server(home) as serving:
        template = serving.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": serving.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        with (
            mock.patch.multiple(constants, HF_HUB_CACHE="", **settings),
            mock.patch.multiple(hub, ASKING_SECONDS=0, DOWNLOAD_SECONDS=0),
            mock.patch.object(_http, "time", SimpleNamespace(sleep=lambda _: None)),
            mock.patch.dict("os.environ", XDG_CACHE_HOME=str(home / "xdg")),
        ):
            serving.new_node("first")
            try:
                yield serving
            finally:
                serving.new_process()
