import hashlib
import json
from types import SimpleNamespace

import pytest
from huggingface_hub.errors import HfHubHTTPError

from linsys_hf._shared.errors import UserError
from linsys_hf._shared.hub import MAX_RETRY_DELAY_SECONDS, RETRY_DELAYS_SECONDS, prepare_repo

REPO = "tester/model"
MODEL_TYPE = "example"
CONFIG = {"config.json": json.dumps({"model_type": MODEL_TYPE})}


@pytest.fixture
def make_directory(tmp_path_factory):
    def write_files(files):
        directory = tmp_path_factory.mktemp("files")
        for name, content in files.items():
            (directory / name).write_text(content)
        return directory

    return write_files


@pytest.fixture
def delays(monkeypatch):
    """The arguments of `time.sleep`, which does not wait."""
    delays = []
    monkeypatch.setattr("linsys_hf._shared.hub.time", SimpleNamespace(sleep=delays.append))
    return delays


@pytest.fixture
def inject_failures(hub, monkeypatch):
    """Answer the next POST requests whose path contains `endpoint` with `(status, headers)`, or hang up on `None`."""
    handle_post = hub.RequestHandlerClass.do_POST

    def inject(endpoint, failures, *, after_processing=False):
        failures = list(failures)

        def fail_or_handle(handler):
            if endpoint not in handler.path or not failures:
                return handle_post(handler)
            failure, reply = failures.pop(0), handler.reply
            if after_processing:
                handler.reply = lambda *args: None
                handle_post(handler)
            else:
                handler.rfile.read(int(handler.headers["Content-Length"]))
            return reply({"error": "injected"}, *failure) if failure else None

        monkeypatch.setattr(hub.RequestHandlerClass, "do_POST", fail_or_handle)

    return inject


def upload(directory, managed_patterns=()):
    return prepare_repo(REPO, MODEL_TYPE).upload_directory(directory, managed_patterns, commit_message="Upload")


def test_upload_replaces_managed_files_in_one_commit_and_keeps_others(hub, make_directory):
    hub.publish(REPO, make_directory({**CONFIG, "old.jinja": "", "w.safetensors": "1", "figure.png": ""}))
    upload(make_directory({**CONFIG, "w.safetensors": "2"}), ["*.jinja", "*.safetensors"])
    assert len(hub.repos[REPO].commits) == 2
    assert sorted(hub.repos[REPO].files) == ["config.json", "figure.png", "w.safetensors"]
    assert hub.repos[REPO].files["w.safetensors"] == b"2"


@pytest.mark.parametrize(
    "files", [{"config.json": '{"model_type": "gpt2"}'}, {"config.json": "{}", "model.pt": ""}, {"q4.gguf": ""}]
)
def test_repo_of_another_model_type_is_rejected(hub, make_directory, files):
    hub.publish(REPO, make_directory(files))
    with pytest.raises(UserError, match="another kind of model"):
        prepare_repo(REPO, MODEL_TYPE)


def test_private_upload_requires_a_private_repo(hub):
    assert hub.repos[prepare_repo("new", MODEL_TYPE, private=True).repo_id].private
    prepare_repo(REPO, MODEL_TYPE)
    with pytest.raises(UserError, match="is public"):
        prepare_repo(REPO, MODEL_TYPE, private=True)


def test_read_only_repo_is_rejected_without_a_retry(hub, delays):
    hub.repos[prepare_repo(REPO, MODEL_TYPE).repo_id].writable = False
    with pytest.raises(HfHubHTTPError, match="403"):
        prepare_repo(REPO, MODEL_TYPE)
    assert delays == []


def test_concurrent_commit_is_not_overwritten(hub, make_directory):
    repo = prepare_repo(REPO, MODEL_TYPE)
    concurrent_commit = hub.publish(REPO, make_directory({"config.json": "{}"}))
    with pytest.raises(HfHubHTTPError, match="412"):
        repo.upload_directory(make_directory(CONFIG), [], commit_message="Upload")
    assert hub.repos[REPO].head == concurrent_commit


@pytest.mark.parametrize("endpoint", ["/repos/create", "/commit/"])
def test_transient_failures_are_retried_after_the_requested_delay(
    hub, make_directory, inject_failures, delays, endpoint
):
    rate_limit = {"RateLimit": '"api";r=0;t=20'}
    failures = [(503, {}), None, (429, {"Retry-After": "7"}), (429, rate_limit), (429, {"Retry-After": "86400"})]
    inject_failures(endpoint, failures)
    upload(make_directory(CONFIG))
    assert delays == [1, 2, 7, 21, MAX_RETRY_DELAY_SECONDS]
    assert list(hub.repos[REPO].files) == ["config.json"]


@pytest.mark.parametrize("failure", [(503, {}), None])
def test_retries_are_bounded_and_end_in_an_os_error(make_directory, inject_failures, delays, failure):
    inject_failures("/commit/", [failure] * 100)
    with pytest.raises(OSError, match="503" if failure else "unreachable"):
        upload(make_directory(CONFIG))
    assert delays == list(RETRY_DELAYS_SECONDS)


def test_commit_whose_response_was_lost_succeeds_once(hub, make_directory, inject_failures, delays, monkeypatch):
    def answer_with_object_ids(handler, path, body):
        """As on the real Hub, the response has the Git object ID of each existing file."""
        files = [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
        for file in files:
            if (data := handler.files.get(file["path"])) is not None:
                file["oid"] = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
        handler.reply({"files": files})

    monkeypatch.setattr(hub.RequestHandlerClass, "answer_preupload", answer_with_object_ids)
    hub.publish(REPO, make_directory({**CONFIG, "old.jinja": ""}))
    inject_failures("/commit/", [(504, {})], after_processing=True)
    commit = upload(make_directory({**CONFIG, "w.safetensors": "2"}), ["*.jinja"])
    assert (commit.oid, len(hub.repos[REPO].commits), delays) == (hub.repos[REPO].head, 2, [1])
