import json
import shutil

import pytest
from safetensors import SafetensorError

from linsys_hf import evaluate
from tests.linsys.support import DATA


@pytest.mark.parametrize("source_type", ["argument", "file", "input"])
def test_command_reads_a_system_from_every_source(linsys, tmp_path, monkeypatch, source_type):
    text = "x,y,z,b\r\n1,1,0,0\r\n0,1,2,2\r\n1,2,1,2\r\n"
    (tmp_path / "system.csv").write_text(text, encoding="utf-8-sig")
    with open(tmp_path / "system.csv", encoding="utf-8") as file:
        monkeypatch.setattr("sys.stdin", file)
        source = {"argument": "-2 1 0 0; 0 1 2 2; 1 2 1 2", "file": "system.csv", "input": "-"}[source_type]
        status, output, _ = linsys("solve", source, "--model", "bundled")
    assert status == 0
    assert "x = [1, 2, 0]\nCorrect" in output
    assert "not the published" in output


def test_command_exits_with_status_3_on_a_wrong_answer(linsys, authors_repo):
    status, output, _ = linsys("solve", "--seed", 0, "--model", authors_repo, "--max-loops", 2, "--json")
    result = json.loads(output)
    assert (status, result["correct"], result["exact"]) == (3, False, [2, 2, 2, 1, 2, 0, 1, 2])


def test_eval_command_prints_the_evaluation(linsys, bundled):
    expected = evaluate(bundled, 50, [2, 8])
    flags = ("eval", "--model", "bundled", "--systems", 50, "--loops", 2, 8)
    assert json.loads(linsys(*flags, "--json")[1])["accuracy"] == expected.accuracy
    assert f"{expected.elimination_accuracy[0]:.2%}" in linsys(*flags)[1]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["solve", "--seed", "1"], "'bundled'"),
        (["solve"], "either a system"),
        (["solve", "absent.txt"], "no file absent.txt"),
        (["solve", "wide.txt"], "not UTF-8"),
        (["solve", "--seed", "1", "--model", "absent.pt"], "no file or directory absent.pt"),
        (["solve", "1 1 | 0; 1 1 | 0", "--model", "bundled"], "3 unknowns"),
        (["solve", "--seed", "1", "--model", "bundled", "--device", "abacus"], "abacus"),
        (["eval", "--model", "bundled", "--systems", "1000001"], "1,000,000"),
        (["eval", "--model", "bundled", "--loops", "0"], "from 1 to 100,000"),
        (["eval", "--model", "bundled", "--seed", "-1"], "seed must be"),
        (["eval", "--model", "bundled", "--modulus", "4"], "prime"),
        (["eval", "--model", "not a repo"], "not a repo"),
        (["eval", "--model", "truncated"], "corrupt"),
        (["eval", "--sytems", "4"], "Did you mean --systems"),
        (["basin", "--res", "many"], "invalid int"),
        (["train", "--learning_rat", "1"], "Did you mean --learning_rate"),
        (["convert", "bundled", "--push_to_hub", "a/b/c"], "a/b/c"),
        (["convert", "bundled", "."], "not empty"),
        (["convert", "bundled"], "Pass an output directory"),
    ],
)
def test_user_error_prints_one_line(linsys, tmp_path, argv, message):
    (tmp_path / "wide.txt").write_text("1 | 1", encoding="utf-16")
    (shutil.copytree(DATA / "model_v1", tmp_path / "truncated") / "model.safetensors").write_bytes(b"truncated")
    status, output, errors = linsys(*argv)
    assert (status, output) == (1, "")
    assert message in errors.splitlines()[-1]


def test_internal_value_error_keeps_its_traceback(linsys, monkeypatch):
    monkeypatch.setattr("linsys_hf.modeling.evaluation.evaluate", lambda *args, **kwargs: int("bug"))
    with pytest.raises(ValueError, match="bug"):
        linsys("eval", "--model", "bundled")


def test_write_failure_prints_one_line_and_leaves_no_directory(linsys, tmp_path, monkeypatch):
    def fail_to_write(*args, **kwargs):
        raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    monkeypatch.setattr("transformers.PreTrainedModel.save_pretrained", fail_to_write)
    status, _, errors = linsys("convert", "bundled", "converted")
    assert (status, "No space left" in errors.splitlines()[-1]) == (1, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["solve", "eval", "basin", "convert", "train"])
def test_help_is_printed(linsys, command):
    status, output, _ = linsys(command, "--help")
    assert (status, f"linsys {command}" in output, "--modulus" in output) == (0, True, True)
