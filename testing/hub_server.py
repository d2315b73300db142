"""A Hub on loopback: the routes that the real client uses to upload and download, without Xet."""

import base64
import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

TOKEN = "hf_secret_of_the_tests"
SIGNATURE = "signed_address_of_the_tests"


def is_large(name):
    return name.endswith(".safetensors")


def blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def metadata(card):
    return yaml.safe_load(card.split(b"---\n")[1]) if card.startswith(b"---\n") else {}


class HubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # Files by commit, commits by repository and branch, and large files by their hashes.
        self.commits, self.refs, self.large, self.private = {}, {}, {}, {}
        self.requests, self.renamed, self.takes_ranges = [], {}, True
        self.token, self.trouble_headers = {"role": "write"}, {"Retry-After": "7"}
        # Each is called with the method and path before a request is served. It may return a status or "drop".
        self.before, self.after = (lambda method, path: None), (lambda method, path: None)

    def commit(self, repo, files, branch="main"):
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit], self.refs[repo, branch] = files, commit
        return commit

    def files(self, repo, revision="main"):
        return self.commits[self.refs.get((repo, revision), revision)]


@contextmanager
def serving():
    with HubServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *unused):
        pass

    def serve(self):
        hub, path = self.server, urlsplit(self.path).path
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        # A look at a file's start is no download.
        start = re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", ""))
        hub.requests.append((method := "RANGE" if start else self.command, path, self.body))
        trouble = hub.before(method, path)
        if not trouble and self.command != "PUT" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            trouble = 401
        if not trouble:
            try:
                status, content, headers = self.route(path)
            except KeyError:
                trouble = 404
        trouble = trouble or hub.after(self.command, path)
        if trouble == "drop":
            return self.connection.shutdown(socket.SHUT_RDWR)
        if trouble:
            status, content, headers = (
                trouble,
                {"error": f"no, {self.headers.get('Authorization')}"},
                hub.trouble_headers,
            )
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        if start and status == 200 and hub.takes_ranges:
            part = content[: int(start[1]) + 1]
            status, content, headers = 206, part, {"Content-Range": f"bytes 0-{len(part) - 1}/{len(content)}"}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        return self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def route(self, path):
        for pattern, action in (
            (r"/api/whoami-v2", lambda: {"name": "org", "auth": {"accessToken": self.server.token}}),
            (r"/api/validate-yaml", lambda: {"metadata": metadata(json.loads(self.body)["content"].encode())}),
            (r"/api/repos/create", self.create),
            (r"/api/models/(.+)/branch/(.+)", self.branch),
            (r"/api/models/(.+)/preupload/(.+)", self.preupload),
            (r"/api/models/(.+)/commit/(.+)", self.commit),
            (r"/api/models/(.+)/tree/([^/]+)/?", self.tree),
            (r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", self.info),
            (r"/.+\.git/info/lfs/objects/batch", self.batch),
            (r"/storage/(\w+)", self.store),
            (r"/(.+)/resolve/([^/]+)/(.+)", self.resolve),
        ):
            if found := re.fullmatch(pattern, path):
                answer = action(*map(unquote, found.groups("main")))
                return answer if isinstance(answer, tuple) else (200, answer, {})
        raise KeyError(path)

    def create(self):
        asked, hub = json.loads(self.body), self.server
        repo = f"{asked['organization']}/{asked['name']}"
        if (repo, "main") in hub.refs:
            return 409, {"url": f"{hub.url}/{repo}"}, {}
        hub.private[repo] = bool(asked.get("private") or asked.get("visibility") == "private")
        hub.commit(repo, {".gitattributes": b"*.safetensors filter=lfs"})
        return {"url": f"{hub.url}/{repo}"}

    def branch(self, repo, name):
        self.server.refs.setdefault((repo, name), self.server.refs[repo, "main"])
        return {}

    def info(self, repo, revision):
        files = self.server.files(repo := self.server.renamed.get(repo, repo), revision)
        return {
            "id": repo,
            "private": self.server.private.get(repo, True),
            "sha": self.server.refs.get((repo, revision), revision),
            "siblings": [{"rfilename": name} for name in files],
            "cardData": metadata(files.get("README.md", b"")),
        }

    def tree(self, repo, revision):
        return [
            {"type": "file", "path": name, "size": len(content), "oid": blob_id(content)}
            | (
                {"lfs": {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 1}}
                if is_large(name)
                else {}
            )
            for name, content in self.server.files(repo, revision).items()
        ]

    def preupload(self, repo, revision):
        names = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {name: "lfs" if is_large(name) else "regular" for name in names}
        return {"files": [{"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes.items()]}

    def batch(self):
        objects = json.loads(self.body)["objects"]
        for blob in (blob for blob in objects if blob["oid"] not in self.server.large):
            blob["actions"] = {"upload": {"href": f"{self.server.url}/storage/{blob['oid']}?{SIGNATURE}"}}
        return {"objects": objects}

    def store(self, oid):
        self.server.large[oid] = self.body
        return {}

    def commit(self, repo, branch):
        hub, files = self.server, dict(self.server.files(repo, branch))
        for key, value in (json.loads(line).values() for line in self.body.splitlines()):
            if key == "header" and value.get("parentCommit", hub.refs[repo, branch]) != hub.refs[repo, branch]:
                return 412, {"error": "A commit has happened since."}, {}
            if key == "deletedFile":
                del files[value["path"]]
            elif key != "header":
                files[value["path"]] = (
                    hub.large[value["oid"]] if key == "lfsFile" else base64.b64decode(value["content"])
                )
        commit = hub.commit(repo, files, "refs/pr/1" if "create_pr" in self.path else branch)
        urls = {"commitUrl": f"{hub.url}/{repo}/commit/{commit}", "pullRequestUrl": f"{hub.url}/{repo}/discussions/1"}
        return {"commitOid": commit, **urls}

    def resolve(self, repo, revision, name):
        content = self.server.files(repo, revision)[name]
        commit = self.server.refs.get((repo, revision), revision)
        return 200, content, {"ETag": blob_id(content), "X-Repo-Commit": commit}
