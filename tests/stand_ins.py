"""Servers on loopback, for the real clients of the Hub and of wandb to talk to."""

import base64
import gzip
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


@contextmanager
def serving(answer):
    """`answer(method, path, headers, body)` gives a status, a JSON value or bytes, and perhaps headers."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
            status, value, *more = answer(self.command, self.path.partition("?")[0], self.headers, body)
            content = value if isinstance(value, bytes) else json.dumps(value).encode()
            self.send_response(status)
            usual = {"Content-Type": "application/json", "Content-Length": len(content)}
            for name, header in (usual | dict(*more)).items():
                self.send_header(name, str(header))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_HEAD = do_POST = do_PUT = respond

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a client that hangs up; a wrong answer fails in the client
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


class HubDownloads:
    """Serves `repositories[name][revision][path]`. `fault` is "gated", "limited", "cut" or None."""

    def __init__(self):
        self.repositories, self.fetched, self.fault = {}, [], None

    def __call__(self, method, path, headers, body):
        if self.fault == "limited":
            return 429, {"error": "Too many requests"}
        api = re.fullmatch(r"/api/\w+/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?.*", path)
        file = re.fullmatch(r"(?:/datasets)?/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)", path)
        name, action, revision = (api or file).groups()[:3]
        if name not in self.repositories:
            return 404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"}
        commits = {hashlib.sha1(each.encode()).hexdigest(): each for each in self.repositories[name]}
        revision = commits.get(revision, unquote(revision or "main"))
        if revision not in self.repositories[name]:
            return 404, {"error": "Revision not found"}, {"X-Error-Code": "RevisionNotFound"}
        files, commit = self.repositories[name][revision], hashlib.sha1(revision.encode()).hexdigest()
        tags = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if action == "tree":
            return 200, [{"type": "file", "path": p, "size": len(files[p]), "oid": tags[p]} for p in files]
        if api:
            return 200, {"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
        if self.fault == "gated":
            return 403, {"error": "Access is restricted"}, {"X-Error-Code": "GatedRepo"}
        path = unquote(file[4])
        self.fetched += [path] * (method == "GET")
        known = {"ETag": f'"{tags[path]}"', "X-Repo-Commit": commit, "Content-Length": len(files[path])}
        return 200, b"" if self.fault == "cut" else files[path], known


class Wandb:
    """Keeps each run's settings, history and summary. With `stalled`, it takes no history."""

    key = "k" * 40

    def __init__(self):
        self.runs, self.stalled = {}, False

    def __call__(self, method, path, headers, body):
        if path.endswith("/file_stream"):
            return self.stream(self.runs[path.split("/")[-2]], json.loads(body).get("files", {}))
        if path != "/graphql":
            return 200, {}
        request = json.loads(body)
        query, variables = request["query"], request.get("variables") or {}
        if "upsertBucket" in query:
            return 200, {"data": {"upsertBucket": self.upsert(variables)}}
        if "RunResumeStatus" in query:
            return 200, {
                "data": {"model": {"id": "1", "name": "p", "bucket": self.resumed(variables["name"])}}
            }
        if "createRunFiles" in query:
            return 200, {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}}
        viewer = {"id": "1", "entity": "me", "username": "me", "name": "me", "flags": "{}"}
        unset = dict.fromkeys(["email", "admin", "deletedAt", "apiKeys", "teams"])
        return 200, {"data": {"viewer": viewer | unset}}

    def upsert(self, variables):
        name = variables.get("name") or variables["id"]
        run = self.runs.setdefault(
            name, {"settings": {}, "wandb-history.jsonl": [], "wandb-summary.json": ["{}"]}
        )
        run["settings"] |= {key: value for key, value in variables.items() if value is not None}
        project = {
            "id": "1",
            "name": run["settings"]["project"],
            "entity": {"id": "1", "name": run["settings"].get("entity", "me")},
        }
        bucket = {
            "id": name,
            "name": name,
            "displayName": run["settings"].get("displayName"),
            "project": project,
        }
        return {"bucket": bucket | {"historyLineCount": len(run["wandb-history.jsonl"])}, "inserted": True}

    def resumed(self, name):
        if name not in self.runs:
            return None
        run = self.runs[name]
        return {
            "id": name,
            "name": name,
            "historyLineCount": len(run["wandb-history.jsonl"]),
            "historyTail": json.dumps(run["wandb-history.jsonl"][-1:]),
            "summaryMetrics": run["wandb-summary.json"][-1],
            "eventsLineCount": 0,
            "logLineCount": 0,
            "eventsTail": "[]",
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }

    def stream(self, run, files):
        if self.stalled:
            return 503, {}
        for name, part in files.items():
            lines = run.setdefault(name, [])
            lines[part["offset"] : part["offset"] + len(part["content"])] = part["content"]
        return 200, {"exitcode": None, "limits": {}}
