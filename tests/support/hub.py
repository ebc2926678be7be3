"""A fake Hugging Face Hub on loopback. It serves one repository, under any name."""

import contextlib
import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

DROP = "drop the connection"


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.cache = {}, cache
        self.requests = []
        self.downloaded = set()  # names of the files that were asked for whole
        self.range_bytes = Counter()  # sent in answer to range requests, by name
        # For "info", "tree" or a file's name: the next answers, each DROP or (status, headers).
        self.failures = {}
        self.ignores_ranges = False
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {
            "HF_ENDPOINT": self.url,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def add(self, folder, pattern="*", under=""):
        """Adds a folder's files to the repository, and returns their names."""
        paths = (path for path in folder.rglob(pattern) if path.is_file())
        added = {under + str(path.relative_to(folder)): path.read_bytes() for path in paths}
        self.files |= added
        return set(added)

    @property
    def commit(self):
        return _hash(repr([(name, _hash(data)) for name, data in self.files.items()]).encode())


def _hash(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        file = re.search(r"/resolve/\w+/(.*)", path)
        # The real Hub also redirects downloads, to its store of large files.
        if file and "range" in self.headers and not path.startswith("/store/"):
            return self._send(302, headers={"location": f"{hub.url}/store{self.path}"})
        if not (file or path.startswith("/api/models/")):
            return self._send(404)
        asked = file[1] if file else "tree" if "/tree/" in path else "info"
        hub.requests.append(asked)
        if self.command == "GET" and hub.failures.get(asked):
            failure = hub.failures[asked].pop(0)
            return None if failure is DROP else self._send(failure[0], headers=failure[1])
        if file:
            return self._send_file(asked)
        if asked == "tree":
            reply = [
                {"type": "file", "path": name, "size": len(data), "oid": _hash(data)}
                for name, data in hub.files.items()
            ]
        else:
            names = [{"rfilename": name} for name in hub.files]
            reply = {"id": "a/b", "sha": hub.commit, "siblings": names}
        return self._send(200, json.dumps(reply).encode())

    def _send_file(self, name):
        hub, data = self.server, self.server.files[name]
        headers = {"x-repo-commit": hub.commit, "etag": f'"{_hash(data)}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))
        if wanted and not hub.ignores_ranges:
            data = data[int(wanted[1]) : int(wanted[2]) + 1]
            hub.range_bytes[name] += len(data)
            return self._send(206, data, headers)
        if self.command == "GET" and not wanted:
            hub.downloaded.add(name)
        return self._send(200, data, headers)

    def _send(self, status, data=b"", headers=None):
        self.send_response(status)
        for header in ((headers or {}) | {"content-length": len(data)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):  # the client may have read enough
                self.wfile.write(data)

    def log_message(self, *_):
        pass
