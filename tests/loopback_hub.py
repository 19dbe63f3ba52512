"""As much of the Hub's protocol as the real client needs to push and to download, served on loopback."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "test-token"


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # id -> {commit: {path: content}}, oldest first
        self.private, self.blobs = set(), {}
        self.creators = {}  # id -> its creator's Authorization header
        self.committed, self.downloaded = [], []  # paths
        self.before_commit = lambda: None
        self.failures = {}  # a part of a path -> the status to answer with, or None to drop the connection

    def commit(self, repo, files):
        commits = self.repos.setdefault(repo, {})
        sha = hashlib.sha1(f"{repo} {len(commits)}".encode()).hexdigest()
        commits[sha] = files
        return sha

    def head(self, repo):
        return next(reversed(self.repos[repo].items()))


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, repo = unquote(urlsplit(self.path).path), r"(?P<repo>[\w-]+/[\w-]+)"
        for part, status in self.server.failures.items():
            if part in path:
                return status and self.send({}, status)
        routes = {
            "/api/repos/create": self.create,
            "/api/validate-yaml": lambda body: self.send({}),
            rf"/api/models/{repo}/preupload/\w+": self.preupload,
            rf"/api/models/{repo}/commit/\w+": self.commit,
            rf"/api/models/{repo}(?:/revision/(?P<revision>\w+))?": self.info,
            rf"/{repo}\.git/info/lfs/objects/batch": self.lfs_batch,
            r"/lfs/(?P<oid>\w+)": self.lfs_upload,
            rf"/{repo}/resolve/(?P<revision>\w+)/(?P<name>.+)": self.download,
        }
        for pattern, route in routes.items():
            if match := re.fullmatch(pattern, path):
                repo = match.groupdict().get("repo")
                trusted = self.headers.get("Authorization", "") in (f"Bearer {TOKEN}", self.server.creators.get(repo))
                if repo and (repo not in self.server.repos or (repo in self.server.private and not trusted)):
                    return self.send({}, 404, {"X-Error-Code": "RepoNotFound"})
                return route(body, **match.groupdict())
        return self.send({}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def send(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def at(self, repo, revision):
        return self.server.head(repo) if revision in (None, "main") else (revision, self.server.repos[repo][revision])

    def create(self, body):
        request = json.loads(body)
        repo = f"{request['organization']}/{request['name']}"
        exists = repo in self.server.repos
        if not exists:
            self.server.commit(repo, {".gitattributes": b""})
            self.server.creators[repo] = self.headers.get("Authorization")
            if request.get("private") or request.get("visibility") == "private":
                self.server.private.add(repo)
        self.send({"url": f"{self.server.url}/{repo}"}, 409 if exists else 200)

    def info(self, body, repo, revision):
        sha, files = self.at(repo, revision)
        siblings = [{"rfilename": name} for name in files]
        self.send({"id": repo, "sha": sha, "private": repo in self.server.private, "siblings": siblings})

    def preupload(self, body, repo):
        paths = [file["path"] for file in json.loads(body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self.send(
            {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}
        )

    def lfs_batch(self, body, repo):
        objects = json.loads(body)["objects"]
        for item in objects:
            item["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{item['oid']}"}}
        self.send({"transfer": "basic", "objects": objects})

    def lfs_upload(self, body, oid):
        self.server.blobs[oid] = body
        self.send({})

    def commit(self, body, repo):
        self.server.before_commit()
        (parent, files), (header, *operations) = self.server.head(repo), map(json.loads, body.splitlines())
        if header["value"].get("parentCommit", parent) != parent:
            return self.send({"error": "A commit has happened since."}, 412)
        files = dict(files)
        for kind, file in ((operation["key"], operation["value"]) for operation in operations):
            if kind == "deletedFile":
                del files[file["path"]]
            else:
                content = self.server.blobs[file["oid"]] if kind == "lfsFile" else base64.b64decode(file["content"])
                files[file["path"]] = content
                self.server.committed.append(file["path"])
        sha = self.server.commit(repo, files)
        return self.send({"commitUrl": f"{self.server.url}/{repo}/commit/{sha}", "commitOid": sha})

    def download(self, body, repo, revision, name):
        sha, files = self.at(repo, revision)
        if name not in files:
            return self.send({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha})
        if self.command == "GET":
            self.server.downloaded.append(name)
        return self.send(
            files[name], 200, {"ETag": f'"{hashlib.sha256(files[name]).hexdigest()}"', "X-Repo-Commit": sha}
        )

    def log_message(self, *arguments):
        pass
