"""A hub on loopback that the real client talks to. It has branches that move, and can fail."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class MockHub(ThreadingHTTPServer):
    """`fault(method, path)` may give a status, "hang up" or "stall" in place of the answer.

    Of a file, it sends `bytes_per_answer` at most, then does `after_part`: "hang up" or "stall".
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.heads, self.commits, self.requests = {}, {}, 0
        self.fault = lambda method, path: None
        self.bytes_per_answer, self.after_part, self.has_ranges = None, "hang up", True
        self.downloads = []  # the name of each file that was asked for, and its Range

    def push(self, repo_id, files):
        """Moves `main` to a commit of these files, and returns that."""
        files = {n: each.encode() if isinstance(each, str) else each for n, each in files.items()}
        commit = hashlib.sha1(repr((repo_id, files)).encode()).hexdigest()
        self.heads[repo_id], self.commits[commit] = commit, files
        return commit

    def push_folder(self, repo_id, folder):
        paths = [path for path in folder.rglob("*") if path.is_file()]
        return self.push(repo_id, {str(p.relative_to(folder)): p.read_bytes() for p in paths})

    def answer(self, path):
        api, file = _API.fullmatch(path), _FILE.fullmatch(path)
        repo_id, revision = (api[1], api[3]) if api else (file[1], file[2]) if file else ("", "")
        if repo_id not in self.heads:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self.heads[repo_id] if revision in (None, "main") else revision
        if (files := self.commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if file and file[3] not in files:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if file:
            body = files[file[3]]
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body
        listed = [
            {"type": "file", "oid": "0", "path": name, "rfilename": name, "size": len(body)}
            for name, body in files.items()
        ]
        info = {"id": repo_id, "sha": commit, "siblings": listed}
        return 200, {}, json.dumps(listed if api[2] == "tree" else info).encode()

    def handle_error(self, *_):
        """A reader of headers hangs up early."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        fault = hub.fault(self.command, path)
        if fault == "stall":
            self.rfile.read(1)  # until the client gives up
        if isinstance(fault, str):
            return
        status, headers, body = (fault, {}, b"") if fault else hub.answer(path)
        is_file = status == 200 and self.command == "GET" and _FILE.fullmatch(path)
        if is_file:
            hub.downloads.append((path.rpartition("/")[2], wanted := self.headers["Range"]))
            if hub.has_ranges and (rest := re.fullmatch(r"bytes=(\d+)-", wanted or "")):
                headers["Content-Range"] = f"bytes {rest[1]}-{len(body) - 1}/{len(body)}"
                status, body = 206, body[int(rest[1]) :]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        part = body[: hub.bytes_per_answer] if is_file else body
        self.wfile.write(part if self.command == "GET" else b"")
        if part != body and hub.after_part == "stall":
            self.rfile.read(1)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def running_hub():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
