"""Stand-ins on loopback for the Hugging Face Hub and for a spot machine's metadata service."""

import hashlib
from contextlib import contextmanager

from testing.hub import Loopback

TOKEN = "hf_" + "NotARealToken" * 3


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

    with Loopback(answer) as server:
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

    with Loopback(answer) as server:
        server.notice, server.asked = False, 0
        yield server
