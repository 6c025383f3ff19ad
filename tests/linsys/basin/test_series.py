"""`linsys basin` and its figures."""

import json

import numpy as np
import pytest
import torch

from linsys_hf import basin
from linsys_hf._shared.atomic_write import lock_directory
from linsys_hf.basin import Field
from tests.linsys.support import build_tiny_model

COMMAND = ("basin", "1 1 0 0; 0 1 2 2; 1 2 1 2", "--model", "bundled", "--res", 6, "--loops", 8, "--half_width", 8)


def test_command_writes_fields_metrics_and_plots_for_a_zoom(linsys, tmp_path):
    assert linsys(*COMMAND, "--zoom", 1, "--lyapunov", 2)[0] == 0
    names = {
        f"{stem}{end}"
        for stem in ("field", "field-zoom1")
        for end in (".npz", ".json", ".png", ".pdf", "-lyapunov.npy")
    }
    assert {path.name for path in (tmp_path / "basin").iterdir()} == names | {"series.png", "series.pdf"}
    outer, inner = (Field.load(f"basin/{stem}.npz") for stem in ("field", "field-zoom1"))
    assert {"center": tuple(inner.settings.center), "half_width": 2.0} == basin.zoom_window(outer)
    report = json.loads((tmp_path / "basin" / "field.json").read_text())
    assert report["settle"] == outer.measures()["settle"]
    assert report["lyapunov"]["max"] == np.load("basin/field-lyapunov.npy").max()


def test_existing_map_is_reused_and_replaced_only_with_overwrite(linsys, tmp_path, monkeypatch):
    monkeypatch.setattr("linsys_hf.basin.series._save_figure", lambda *call: None)
    linsys(*COMMAND)
    written = (tmp_path / "basin" / "field.npz").stat().st_mtime_ns
    assert linsys(*COMMAND)[0] == 0
    status, _, errors = linsys(*COMMAND, "--plane_seed", 1)
    assert (status, "differs in seed" in errors) == (1, True)
    assert (tmp_path / "basin" / "field.npz").stat().st_mtime_ns == written
    assert linsys(*COMMAND, "--plane_seed", 1, "--overwrite")[0] == 0
    assert Field.load("basin/field.npz").settings.seed == 1


def test_overwrite_deletes_files_derived_from_the_old_map(linsys, tmp_path, monkeypatch):
    monkeypatch.setattr("linsys_hf.basin.series._save_figure", lambda figure, stem: stem.with_suffix(".png").touch())
    linsys(*COMMAND, "--zoom", 1, "--lyapunov", 2)
    (tmp_path / "basin" / "field-zoom-notes.json").write_text("user")
    assert linsys(*COMMAND, "--plane_seed", 1, "--overwrite")[0] == 0
    names = {path.name for path in (tmp_path / "basin").iterdir()}
    assert names == {"field.npz", "field.json", "field.png", "field-zoom-notes.json"}


def test_map_is_not_reused_for_another_head_count(linsys, bundled, monkeypatch):
    monkeypatch.setattr("linsys_hf.basin.series._save_figure", lambda *call: None)
    torch.save(bundled.state_dict(), "model.pt")
    command = (*COMMAND, "--model", "model.pt", "--num_unknowns", 3, "--num_attention_heads")
    assert [linsys(*command, heads)[0] for heads in (8, 8, 4)] == [0, 0, 1]


@pytest.mark.parametrize("command", [COMMAND, ("convert", "bundled"), ("train", "--preset", "small")])
def test_locked_directory_is_rejected(linsys, tmp_path, command):
    with lock_directory(tmp_path / "busy"):
        status, _, errors = linsys(*command, "--output_dir", "busy")
    assert (status, "Another run" in errors) == (1, True)


def test_checkpoints_give_a_series(linsys, tmp_path):
    for step in (0, 10):
        model = build_tiny_model()
        model.wte.weight.data += step
        model.save_pretrained(tmp_path / "run" / f"checkpoint-{step}")
    flags = ("--model", "run", "--checkpoints", "checkpoint-0", "checkpoint-10", "--res", 3, "--loops", 2)
    assert linsys("basin", "--seed", 1, *flags)[0] == 0
    first, second = (Field.load(path).settings for path in sorted((tmp_path / "basin").glob("*.npz")))
    assert (first.model, second.model) == ("checkpoint-0", "checkpoint-10")
    assert first.weights != second.weights
    assert (tmp_path / "basin" / "series.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "flags", [("--res", 5000), ("--zoom", 99), ("--zoom_factor", 1), ("--lyapunov", -1), ("--plane_seed", 2**70)]
)
def test_invalid_request_writes_nothing(linsys, tmp_path, flags):
    assert linsys(*COMMAND, *flags)[0] == 1
    assert not list(tmp_path.iterdir())
