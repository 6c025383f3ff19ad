"""As much of the hub's HTTP API as the real client needs to create, upload and download, held in memory."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit


@dataclass
class Repo:
    private: bool = False
    writable: bool = True
    commits: dict = field(default_factory=dict)
    head: str = ""

    def commit(self, files, sha=None):
        self.head = sha or hashlib.sha1(repr((self.head, id(self), sorted(files))).encode()).hexdigest()
        self.commits[self.head] = files
        return self.head

    @property
    def files(self):
        return self.commits.get(self.head, {})


class Hub(ThreadingHTTPServer):
    """`repos` maps "owner/name" (or "datasets/owner/name") to a Repo; `downloads` lists (repo, file) as fetched.

    `requests` lists the path of every request.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.downloads, self.requests = {}, [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repo_id, directory, sha=None):
        """Commit `directory` as the whole content of a repo, optionally under the hash `sha`, and return the hash."""
        paths = Path(directory).rglob("*")
        files = {p.relative_to(directory).as_posix(): p.read_bytes() for p in paths if p.is_file()}
        return self.repos.setdefault(repo_id, Repo()).commit(files, sha)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, headers=()):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(data)), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def reply_not_found(self, what, headers=()):
        self.reply({"error": f"{what} not found"}, 404, {"X-Error-Code": f"{what}NotFound", **dict(headers)})

    def route(self):
        url = urlsplit(self.path)
        self.server.requests.append(url.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if url.path == "/api/repos/create":
            return self.create(json.loads(body))
        if url.path == "/api/validate-yaml":
            return self.reply({})
        if url.path == "/api/whoami-v2":
            return self.reply({"name": "tester"})
        suffix = r"([^/]+/[^/]+)(?:/([\w-]+)(?:/([^/]+)(?:/(.*))?)?)?"
        match = re.fullmatch(f"(?:/api/models|/api/(datasets)|/(datasets))?/{suffix}", url.path)
        if not match:
            return self.reply_not_found("Repo")
        kind, name, action, revision, path = match[1] or match[2], *match.groups()[2:]
        self.name, self.key = name, f"{kind}/{name}" if kind else name
        self.repo = self.server.repos.get(self.key)
        if self.repo is None:
            return self.reply_not_found("Repo")
        if action == "auth-check":
            return self.reply({}, 200 if self.repo.writable or revision != "write" else 403)
        self.sha = self.repo.head if revision in (None, "main") else revision
        if self.sha not in self.repo.commits:
            return self.reply_not_found("Revision")
        self.files, self.query = self.repo.commits[self.sha], parse_qs(url.query)
        answer = getattr(self, f"answer_{(action or 'revision').replace('-', '_')}", None)
        return answer(unquote(path or ""), body) if answer else self.reply_not_found("Entry")

    do_GET = do_HEAD = do_POST = route

    def create(self, request):
        name = f"{request.get('organization') or 'tester'}/{request['name']}"
        if name not in self.server.repos:
            self.server.repos[name] = Repo(bool(request.get("private")) or request.get("visibility") == "private")
            self.server.repos[name].commit({})
        self.reply({"url": f"{self.server.url}/{name}"})

    def list_entries(self):
        directories = {parent.as_posix() for name in self.files for parent in Path(name).parents} - {"."}
        return [{"type": "directory", "path": name, "oid": "0" * 40} for name in sorted(directories)] + [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in self.files.items()
        ]

    def answer_revision(self, path, body):
        siblings = [{"rfilename": name} for name in self.files]
        self.reply({"id": self.name, "sha": self.sha, "private": self.repo.private, "siblings": siblings})

    def answer_tree(self, path, body):
        is_recursive = self.query.get("recursive", [""])[0].lower() == "true"
        inside = [
            e for e in self.list_entries() if Path(path) in list(Path(e["path"]).parents)[: None if is_recursive else 1]
        ]
        return self.reply(inside) if inside or not path else self.reply_not_found("Entry")

    def answer_paths_info(self, path, body):
        self.reply([entry for entry in self.list_entries() if entry["path"] in parse_qs(body.decode())["paths"]])

    def answer_resolve(self, path, body):
        headers = {"X-Repo-Commit": self.sha}
        if path not in self.files:
            return self.reply_not_found("Entry", headers)
        data = self.files[path]
        headers["ETag"] = f'"{hashlib.sha1(data).hexdigest()}"'
        if self.command == "GET":
            self.server.downloads.append((self.key, path))
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(data[int(span[1]) : int(span[2]) + 1], 206, headers)
        return self.reply(data, 200, headers)

    def answer_preupload(self, path, body):
        files = json.loads(body)["files"]
        self.reply({"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]})

    def answer_commit(self, path, body):
        files = dict(self.files)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "header" and line["value"].get("parentCommit", self.sha) != self.sha:
                return self.reply({"error": "A commit has happened since."}, 412)
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        sha = self.repo.commit(files)
        self.reply({"commitUrl": f"{self.server.url}/{self.name}/commit/{sha}", "commitOid": sha})
