"""Stand-ins on loopback for the Hugging Face Hub and for a spot machine's metadata service."""

import hashlib
import http.server
import threading
from contextlib import contextmanager

TOKEN = "hf_" + "NotARealToken" * 3


@contextmanager
def _serving(answer):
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

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def hub(commits):
    """One private model. `commits` maps ids to folders, and `main` is the last. `downloads` lists the files sent."""
    downloads = []

    def answer(request):
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        revision, _, name = request.path.partition("/resolve/")[2].partition("/")
        commit = revision if revision in commits else list(commits)[-1]
        if not (file := commits[commit] / name).is_file():
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        if request.command == "GET":
            downloads.append((commit, name))
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(file.read_bytes()).hexdigest()}, file.read_bytes()

    with _serving(answer) as server:
        server.downloads = downloads
        yield server


@contextmanager
def metadata():
    """It gives notice once `notice` is set. `asked` counts the questions."""

    def answer(request):
        if request.command == "PUT":
            return 200, {}, b"session"
        if request.headers.get("X-aws-ec2-metadata-token") != "session":
            return 401, {}, b""
        server.asked += 1
        return (200, {}, b'{"action": "terminate"}') if server.notice else (404, {}, b"")

    with _serving(answer) as server:
        server.notice, server.asked = False, 0
        yield server
