"""Uploading a model to the Hub in one commit, after checking the repo's visibility and contents."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from linsys_hf._shared.cards import CARD_FILENAME, merge_card
from linsys_hf._shared.errors import UserError

RETRY_DELAYS_SECONDS = (1, 2, 4, 8, 16, 32)
MAX_RETRY_DELAY_SECONDS = 301  # The Hub's rate limits reset every five minutes.
_TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)
_MODEL_FILE = re.compile(r"(adapter_)?config\.json|.*\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|h5|msgpack)")


def _call_with_retries[T](request: Callable[[], T]) -> T:
    """Call `request`, and retry it after a transient failure. `HfApi` does not retry commits or repo queries."""
    for backoff in RETRY_DELAYS_SECONDS:
        try:
            return request()
        except HfHubHTTPError as error:
            if error.response.status_code not in _TRANSIENT_STATUS_CODES:
                raise
            cause, delay = f"HTTP {error.response.status_code}", max(backoff, _get_requested_delay(error))
        except httpx.TransportError as error:
            cause, delay = type(error).__name__, backoff
        print(f"A Hub request failed ({cause}). Retrying in {delay} s.", file=sys.stderr)
        time.sleep(delay)
    try:
        return request()
    except httpx.TransportError as error:
        raise ConnectionError(f"The Hub is unreachable after {len(RETRY_DELAYS_SECONDS)} retries: {error}") from error


def _get_requested_delay(error: HfHubHTTPError) -> int:
    headers = error.response.headers
    if (rate_limit := parse_ratelimit_headers(headers)) and not rate_limit.remaining:
        return min(rate_limit.reset_in_seconds + 1, MAX_RETRY_DELAY_SECONDS)
    return min(int(seconds), MAX_RETRY_DELAY_SECONDS) if (seconds := headers.get("Retry-After", "")).isdecimal() else 0


@dataclass(frozen=True)
class Repo:
    """A branch of a Hub repo, at the commit that `prepare_repo` checked."""

    api: HfApi
    repo_id: str
    revision: str | None
    commit: str | None
    files: frozenset[str]
    create_pr: bool

    def read_text(self, filename: str) -> str | None:
        if filename not in self.files:
            return None
        return Path(self.api.hf_hub_download(self.repo_id, filename, revision=self.commit)).read_text("utf-8")

    def read_config(self) -> dict[str, Any]:
        return json.loads(self.read_text("config.json") or "{}")

    def upload_directory(
        self, directory: str | Path, managed_patterns: Iterable[str], **commit_options: Any
    ) -> CommitInfo:
        """Commit all files of `directory`. The commit fails if the branch has changed since `prepare_repo`.

        Args:
            managed_patterns: Glob patterns. Files of the repo that match one and are not in `directory` are deleted.
            commit_options: `commit_message`, and optionally `commit_description`.
        """
        paths = sorted(path for path in Path(directory).rglob("*") if path.is_file())
        uploads: dict[str, Path | bytes] = {path.relative_to(directory).as_posix(): path for path in paths}
        if CARD_FILENAME in uploads:
            card = Path(directory, CARD_FILENAME).read_text("utf-8")
            uploads[CARD_FILENAME] = merge_card(card, self.read_text(CARD_FILENAME)).encode()
        others = self.files - uploads.keys()
        stale = {name for pattern in managed_patterns for name in others if fnmatchcase(name, pattern)}

        def create_commit() -> CommitInfo:
            # If only the response to an earlier attempt was lost, no operation changes the branch, and the client
            # returns the existing commit.
            deletions = sorted(stale.intersection(_get_branch_state(self.api, self.repo_id, self.revision)[1]))
            operations = [*map(CommitOperationDelete, deletions), *map(CommitOperationAdd, uploads, uploads.values())]
            return self.api.create_commit(
                self.repo_id,
                operations,  # type: ignore[arg-type]
                revision=self.revision,
                create_pr=self.create_pr,
                parent_commit=self.commit,
                **commit_options,
            )

        return _call_with_retries(create_commit)


def _get_branch_state(api: HfApi, repo_id: str, revision: str | None) -> tuple[str | None, frozenset[str]]:
    """Return the head commit and the file names of a branch."""
    info = api.model_info(repo_id, revision=revision)
    return info.sha, frozenset(file.rfilename for file in info.siblings or ())


def prepare_repo(
    repo_id: str,
    model_type: str,
    *,
    private: bool | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    create_pr: bool = False,
) -> Repo:
    """Create the repo if necessary, and raise unless a model of `model_type` can be uploaded to it.

    Call it before a long job, to fail early, and again immediately before `Repo.upload_directory`.
    """
    api = HfApi(token=token)

    def create_repo() -> Repo:
        full_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if private and not api.model_info(full_id).private:
            raise UserError(f"{full_id} already exists and is public. Make it private on the Hub, or use another name.")
        if not create_pr and not (revision or "").startswith("refs/pr/"):
            api.auth_check(full_id, write=True)
            if revision:
                api.create_branch(full_id, branch=revision, exist_ok=True)
        return Repo(api, full_id, revision, *_get_branch_state(api, full_id, revision), create_pr)

    try:
        repo = _call_with_retries(create_repo)
    except HFValidationError as error:
        raise UserError(str(error)) from error
    model_files = sorted(filter(_MODEL_FILE.fullmatch, repo.files))
    if model_files and repo.read_config().get("model_type") != model_type:
        examples = ", ".join(model_files[:3])
        raise UserError(f"{repo.repo_id} contains another kind of model ({examples}). Use another repo.")
    return repo
