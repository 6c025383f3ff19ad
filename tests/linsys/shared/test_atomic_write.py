import itertools
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from linsys_hf._shared.atomic_write import (
    list_directory,
    lock_directory,
    write_directory_atomically,
    write_file_atomically,
)
from linsys_hf._shared.errors import UserError

OLD = {"a.json": "old", "m.safetensors": "old", "sub/z.txt": "old", "template.jinja": "old"}
NEW = {"a.json": "new", "m.safetensors": "new", "sub/z.txt": "new", "z.json": "new"}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)


def save_files(directory, files):
    with write_directory_atomically(directory, ["*.json", "*.jinja"]) as staging_directory:
        write_files(staging_directory, files)


def save_file(path, text, **options):
    with write_file_atomically(path, **options) as staged_path:
        staged_path.write_text(text)


def read_files(directory, names=OLD | NEW):
    return {name: (directory / name).read_text() for name in names if (directory / name).exists()}


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_directory_write_replaces_managed_files_and_keeps_others(tmp_path):
    save_files(tmp_path, OLD | {"notes.md": "user"})
    save_files(tmp_path, NEW)
    assert read_files(tmp_path) == NEW
    assert {path.name for path in tmp_path.iterdir()} == {"a.json", "m.safetensors", "sub", "z.json", "notes.md"}


def test_failed_write_changes_nothing(tmp_path):
    save_files(tmp_path, OLD)
    with pytest.raises(TypeError):
        save_files(tmp_path, NEW | {"last": None})
    for name in ("a.json", "z.json"):
        with pytest.raises(TypeError):
            save_file(tmp_path / name, None, overwrite=True)
    assert read_files(tmp_path) == OLD
    assert not list(tmp_path.glob(".*"))


def test_hidden_user_files_are_kept(tmp_path):
    user_files = dict.fromkeys([".writing/draft.md", ".written/draft.md", ".run.lock", ".write.lock"], "user")
    write_files(tmp_path, user_files)
    with lock_directory(tmp_path):
        assert len(list_directory(tmp_path)) == len(user_files)
        save_files(tmp_path, NEW)
        save_file(tmp_path / "output.csv", "new")
    assert read_files(tmp_path, user_files) == user_files


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o400])
def test_replaced_files_keep_their_mode(tmp_path, mode):
    save_files(tmp_path, OLD)
    paths = [tmp_path / name for name in ("a.json", "m.safetensors", "sub/z.txt")]
    for path in paths:
        path.chmod(mode)
    save_files(tmp_path, NEW)
    save_file(paths[0], "newer", overwrite=True)
    assert [get_mode(path) for path in paths] == [mode] * 3


def test_new_file_has_the_default_mode_and_staged_files_are_private(tmp_path):
    (tmp_path / "reference").touch()
    with write_file_atomically(tmp_path / "a") as staged_path, write_directory_atomically(tmp_path) as directory:
        staged_path.touch()
        assert get_mode(staged_path.parent) == get_mode(directory) == 0o700
    assert get_mode(tmp_path / "a") == get_mode(tmp_path / "reference")


def test_group_access_is_dropped_if_the_group_cannot_be_kept(tmp_path, monkeypatch):
    (path := tmp_path / "a.csv").touch()
    path.chmod(0o640)
    original_stat = Path.stat

    def stat_with_other_group(self, **options):
        status = original_stat(self, **options)
        return os.stat_result([*status[:5], status.st_gid + 1, *status[6:]]) if self == path else status

    def deny_chown(*args):
        raise PermissionError

    monkeypatch.setattr(Path, "stat", stat_with_other_group)
    monkeypatch.setattr(os, "chown", deny_chown)
    save_file(path, "new", overwrite=True)
    assert get_mode(path) == 0o600


def test_existing_file_requires_overwrite_and_a_link_is_followed(tmp_path):
    save_file(target := tmp_path / "new" / "target.txt", "old")
    (link := tmp_path / "link.csv").symlink_to(target)
    with pytest.raises(FileExistsError, match="already exists"):
        save_file(link, "new")
    with pytest.raises(UserError, match="not a regular file"):
        save_file(target.parent, "new", overwrite=True)
    assert target.read_text() == "old"
    save_file(link, "new", overwrite=True)
    assert link.is_symlink()
    assert target.read_text() == "new"


def test_file_created_during_the_write_and_the_new_output_are_both_kept(tmp_path):
    path = tmp_path / "output.csv"
    with pytest.raises(FileExistsError) as raised, write_file_atomically(path) as staged_path:  # noqa: PT012
        staged_path.write_text("output")
        path.write_text("concurrent")
    (fallback,) = tmp_path.glob("output-*.csv")
    assert str(fallback) in str(raised.value)
    assert (path.read_text(), fallback.read_text()) == ("concurrent", "output")


def test_kill_at_any_point_leaves_no_loadable_mixture_and_the_next_run_recovers(tmp_path, monkeypatch):
    directory, snapshots, counter = tmp_path / "model", [], itertools.count()
    save_files(directory, OLD)

    def add_snapshot(method):
        def call_after_snapshot(*args, **kwargs):
            snapshots.append(shutil.copytree(directory, tmp_path / str(next(counter))))
            return method(*args, **kwargs)

        return call_after_snapshot

    with monkeypatch.context() as patch:
        for name in ("unlink", "replace", "rename"):
            patch.setattr(Path, name, add_snapshot(getattr(Path, name)))
        save_files(directory, NEW)
    assert any(read_files(snapshot) not in (OLD, NEW) for snapshot in snapshots)
    for snapshot in snapshots:
        files = read_files(snapshot)
        assert files in (OLD, NEW) or ("m.safetensors" not in files and len(set(files.values())) <= 1)
        with lock_directory(snapshot):
            assert read_files(snapshot) == NEW or read_files(snapshot) == files == OLD


def test_save_interrupted_under_release_0_3_0_is_completed(tmp_path):
    write_files(tmp_path, {".written/m.safetensors": "new", ".written/.stale.json": '["a.json"]', "a.json": "old"})
    with lock_directory(tmp_path):
        assert list_directory(tmp_path) == [tmp_path / "m.safetensors"]


def test_locked_directory_rejects_a_second_run(tmp_path):
    def run_second_job():
        with lock_directory(tmp_path):
            save_files(tmp_path, NEW)

    with lock_directory(tmp_path), ThreadPoolExecutor() as pool:
        assert list_directory(tmp_path) == []
        save_files(tmp_path, OLD)
        for attempt in (pool.submit(run_second_job).result, run_second_job):
            with pytest.raises(UserError, match="Another run is using"):
                attempt()
    assert read_files(tmp_path) == OLD
    run_second_job()
    assert read_files(tmp_path) == NEW


def test_run_without_output_leaves_no_directory(tmp_path):
    with lock_directory(tmp_path / "new"):
        pass
    assert not list(tmp_path.iterdir())


def test_concurrent_writes_are_serialized(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save_files, [tmp_path] * 8, [OLD, NEW] * 4))
    assert read_files(tmp_path) in (OLD, NEW)
