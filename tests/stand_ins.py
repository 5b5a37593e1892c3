"""Servers on loopback, for the real clients of the Hub and of wandb to talk to."""

import base64
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(answer):
    """`answer(method, path, headers, body)` gives a status and a JSON value. Yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, value = answer(self.command, self.path.partition("?")[0], self.headers, body)
            content = json.dumps(value).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = respond

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Hub:
    """Its one user, `me`, may write to their own repositories. Weights arrive by LFS."""

    token = "hf_" + "madeup" * 6

    def __init__(self):
        self.private, self.files, self.blobs = {}, {}, {}
        self.commits, self.full, self.address = 0, False, None

    def __call__(self, method, path, headers, body):
        if path.startswith("/blobs/"):
            self.blobs[path.removeprefix("/blobs/")] = body
            return 200, {}
        if headers.get("Authorization") != f"Bearer {self.token}":
            return 401, {"error": "Invalid credentials"}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if path.endswith("/objects/batch"):
            return 200, {"objects": [self.upload_to(each) for each in json.loads(body)["objects"]]}
        match = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?([^/]*).*", path)
        if not match or match[1] not in self.private:
            return 404, {"error": "Repository not found"}
        name, action = match.groups()
        if action == "tree":
            return 200, [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in self.files[name]]
        if action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            return 200, {"files": [{"path": p, "uploadMode": modes[p], "shouldIgnore": False} for p in paths]}
        if action == "commit":
            return self.commit(name, map(json.loads, body.splitlines()))
        return 200, {"id": name, "private": self.private[name]}

    def create(self, request):
        name = f"{request['organization']}/{request['name']}"
        if request["organization"] != "me":
            return 403, {"error": "You may not create a model there"}
        if name in self.private:
            return 409, {"error": "It exists"}
        self.private[name] = request.get("private") or request.get("visibility") == "private"
        self.files[name] = {}
        return 200, {"url": f"{self.address}/{name}"}

    def upload_to(self, blob):
        return blob | {"actions": {"upload": {"href": f"{self.address}/blobs/{blob['oid']}"}}}

    def commit(self, name, lines):
        if self.full:
            return 400, {"error": "Out of storage"}
        for line in lines:
            kind, value = line["key"], line["value"]
            if kind == "file":
                self.files[name][value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                self.files[name][value["path"]] = self.blobs[value["oid"]]
            elif kind == "deletedFile":
                del self.files[name][value["path"]]
        self.commits += 1
        return 200, {"commitUrl": f"{self.address}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
