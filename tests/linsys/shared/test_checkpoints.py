import pytest
import torch
from safetensors.torch import save_file

from linsys_hf._shared.checkpoints import find_checkpoint
from linsys_hf._shared.errors import UserError

FILES = ["run.json", "model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"]


@pytest.fixture
def run(tmp_path):
    for step in (9, 10):
        directory = tmp_path / f"checkpoint-{step}"
        directory.mkdir()
        save_file({"weight": torch.ones(99)}, directory / "model.safetensors")
        for name in FILES[2:]:
            torch.save(torch.ones(99), directory / name)
        for name in ("run.json", "trainer_state.json"):
            (directory / name).write_text('{"a": 1}')
    return tmp_path


def test_last_checkpoint_has_the_highest_step(run):
    for argument in ("last", "True", True, str(run)):
        assert find_checkpoint(argument, run, "run.json") == run / "checkpoint-10"
    assert find_checkpoint(str(run / "checkpoint-9"), run, "run.json") == run / "checkpoint-9"
    assert find_checkpoint("false", run, "run.json") is None
    assert find_checkpoint("true", run / "new", "run.json") is None
    with pytest.raises(UserError, match=r"contains no checkpoint.*checkpoint-9"):
        find_checkpoint(str(run / "checkpoint-8"), run, "run.json")


def test_interrupted_save_is_reported_and_skipped(run, capsys):
    (run / "checkpoint-10" / "trainer_state.json").write_text('{"a"')
    assert find_checkpoint("last", run, "run.json") == run / "checkpoint-9"
    assert "checkpoint-10" in capsys.readouterr().err


@pytest.mark.parametrize("name", FILES)
def test_truncated_or_missing_file_is_named(run, name):
    file = run / "checkpoint-10" / name
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(UserError, match=f"checkpoint-10 .*{name} is corrupt.*checkpoint-9"):
        find_checkpoint("last", run, "run.json")
    file.unlink()
    with pytest.raises(UserError, match=r"checkpoint-10 .*it has no"):
        find_checkpoint("last", run, "run.json")
