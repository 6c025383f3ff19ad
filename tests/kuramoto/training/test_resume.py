import json
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from kuramoto_hf import cli
from kuramoto_hf.training import arguments
from kuramoto_hf.training.checkpointing import RunRecord
from kuramoto_hf.training.trainer import TaskTrainer
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny
from tests.kuramoto.results import assert_same_weights, get_logged_values, load_weights, run_finetune

# Ten steps per epoch, the last with a short batch.
TWO_EPOCHS = {"max_steps": 16, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 1}


@pytest.fixture
def send_signal_at_step(monkeypatch):
    def install_signal(step, signal_number):
        compute = TaskTrainer.compute_loss

        def send_signal_then_call(trainer, *args, **kwargs):
            if trainer.state.global_step == step - 1:
                signal.raise_signal(signal_number)
            return compute(trainer, *args, **kwargs)

        monkeypatch.setattr(TaskTrainer, "compute_loss", send_signal_then_call)

    return install_signal


@pytest.mark.parametrize(
    ("step", "signal_number", "overrides"),
    [
        (13, signal.SIGINT, {}),
        (10, signal.SIGTERM, {"model": "gpt2", "base_dropout": True}),
        (12, signal.SIGTERM, {"model": "gpt2", "base_dropout": True, "eval_strategy": "steps", "eval_steps": 6}),
        (13, signal.SIGINT, {"train_sampling_strategy": "group_by_length", "save_strategy": "no"}),
        (8, signal.SIGINT, {"keep_best": None, "ramp_steps": None}),
        (13, signal.SIGINT, {"couple_tokens": True, "gain": 16, "learning_rate": 4e-4}),
    ],
)
def test_interrupted_run_resumes_to_the_same_weights(
    finetune, send_signal_at_step, tmp_path, capsys, step, signal_number, overrides
):
    uninterrupted = finetune(output_dir=tmp_path / "uninterrupted", **TWO_EPOCHS | overrides)
    handler = signal.getsignal(signal_number)
    send_signal_at_step(step, signal_number)
    with pytest.raises(SystemExit, match=str(128 + signal_number)):
        finetune(**TWO_EPOCHS | overrides)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [f"checkpoint-{step}"]
    assert signal.getsignal(signal_number) == handler

    cli.main(shlex.split(capsys.readouterr().out.splitlines()[-1])[1:])
    assert_same_weights(tmp_path / "out", tmp_path / "uninterrupted")
    assert (
        get_logged_values(tmp_path / "out", "learning_rate")[-3:]
        == get_logged_values(tmp_path / "uninterrupted", "learning_rate")[-3:]
    )
    resumed = json.loads((tmp_path / "out" / "all_results.json").read_text())
    assert (resumed["base_eval_loss"], resumed["eval_loss"]) == (
        uninterrupted["base_eval_loss"],
        uninterrupted["eval_loss"],
    )
    assert (
        resumed["train_loss"]
        == uninterrupted["train_loss"]
        == pytest.approx(sum(get_logged_values(tmp_path / "uninterrupted", "loss")) / 16)
    )


def test_signal_during_the_last_evaluation_saves_a_checkpoint(finetune, tmp_path, monkeypatch):
    shared_flags = {"save_strategy": "no", "lr_scheduler_type": "constant"}
    finetune(output_dir=tmp_path / "uninterrupted", **shared_flags)
    predict = TaskTrainer.prediction_step

    def send_signal_then_call(trainer, *args, **kwargs):
        if trainer.state.global_step:
            signal.raise_signal(signal.SIGTERM)
        return predict(trainer, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(TaskTrainer, "prediction_step", send_signal_then_call)
        with pytest.raises(SystemExit, match="143"):
            finetune(**shared_flags)
    assert finetune(**shared_flags, resume_from_checkpoint=[])["steps"] == 4
    assert_same_weights(tmp_path / "out", tmp_path / "uninterrupted")


def test_kill_during_a_save_keeps_the_previous_checkpoint(finetune, flags, tmp_path):
    schedule_flags = {"max_steps": 6, "save_steps": 2, "save_total_limit": 1}
    program = """
        import os, signal, sys, torch
        from kuramoto_hf.cli import main

        save = torch.save

        def save_and_kill(value, path):
            save(value, path)
            if "checkpoint-4" in str(path):
                os.truncate(path, 100)
                os.kill(os.getpid(), signal.SIGKILL)

        torch.save = save_and_kill
        main(["finetune", *sys.argv[1:]])
    """
    killed = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program), *flags(**schedule_flags)], capture_output=True
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr.decode()
    assert [path.name for path in (tmp_path / "out").glob("checkpoint-*")] == ["checkpoint-2"]
    finetune(**schedule_flags, resume_from_checkpoint=[])
    finetune(**schedule_flags, output_dir=tmp_path / "uninterrupted")
    assert_same_weights(tmp_path / "out", tmp_path / "uninterrupted", atol=1e-5)
    assert [path.name for path in (tmp_path / "out").glob("*checkpoint*")] == ["checkpoint-6"]


def test_resuming_with_other_data_or_settings_is_rejected(finetune, pairs_file):
    finetune(max_steps=2)
    for overrides, message in [
        ({"per_device_train_batch_size": 2}, "total_batch_size changed from 4 to 2"),
        ({"model": "gpt2"}, "model_name_or_path changed"),
        ({"learning_rate": 0.1}, "learning_rate changed"),
        ({"adam_beta2": 0.5}, "adam_beta2 changed"),
        ({"validation_file": pairs_file, "max_eval_samples": 2}, "checksum changed"),
        ({"dt": 0.123}, "--dt"),
    ]:
        with pytest.raises(UserError, match=message):
            finetune(resume_from_checkpoint=[], **overrides)
    pairs_file.write_text(pairs_file.read_text().replace("The", "One"))
    with pytest.raises(UserError, match="train_checksum"):
        finetune(resume_from_checkpoint=[])


def test_resuming_with_other_validation_records_is_rejected(finetune, tmp_path):
    validation = tiny.write_records(tmp_path / "validation.csv", tiny.make_pair_records()[:2])
    finetune(validation_file=validation, max_steps=1)
    tiny.write_records(validation, tiny.make_pair_records()[2:4])
    with pytest.raises(UserError, match="eval_checksum changed"):
        finetune(validation_file=validation, resume_from_checkpoint=[])


def test_resuming_a_finished_run_keeps_its_metrics_and_its_edited_card(finetune, tmp_path):
    first = finetune()
    (tmp_path / "out" / "README.md").write_text("My own card.")
    second = finetune(resume_from_checkpoint=[])
    names = "train_loss", "train_runtime", "eval_loss", "base_eval_loss"
    assert [second[name] for name in names] == [first[name] for name in names]
    assert "My own card." in (tmp_path / "out" / "README.md").read_text()


def test_checkpoint_without_optimizer_state_is_rejected(finetune, tmp_path):
    finetune(max_steps=2)
    (tmp_path / "out" / "checkpoint-2" / "optimizer.pt").unlink()
    with pytest.raises(UserError, match=r"checkpoint-2 .* no optimizer\.pt"):
        finetune(resume_from_checkpoint=[])


def test_resumed_run_uses_its_recorded_defaults(finetune, tmp_path, monkeypatch):
    finetune(output_dir=tmp_path / "uninterrupted", save_steps=2)
    monkeypatch.setattr(arguments, "DEFAULTS", arguments.DEFAULTS | {"learning_rate": 0.5, "max_grad_norm": 1e-3})
    run_finetune(
        [
            "--output_dir",
            str(tmp_path / "out"),
            "--resume_from_checkpoint",
            str(tmp_path / "uninterrupted" / "checkpoint-2"),
        ]
    )
    assert_same_weights(tmp_path / "out", tmp_path / "uninterrupted")


def test_best_weights_are_restored_on_resume(finetune, skip_improvement_check, tmp_path):
    # The highest loss counts as the best, so that it lies before the checkpoint.
    shared_flags = {
        "keep_best": True,
        "greater_is_better": True,
        "max_steps": 8,
        "save_steps": 6,
        "learning_rate": 0.02,
    }
    uninterrupted = finetune(output_dir=tmp_path / "uninterrupted", **shared_flags)
    resumed = finetune(resume_from_checkpoint=tmp_path / "uninterrupted" / "checkpoint-6", **shared_flags)
    assert resumed["best_step"] == uninterrupted["best_step"] < 6
    torch.testing.assert_close(load_weights(tmp_path / "out"), load_weights(tmp_path / "uninterrupted"), rtol=0, atol=0)


def test_classifier_resumes_with_its_head(finetune, skip_improvement_check, tmp_path):
    shared_flags = {
        "train_file": tiny.write_records(tmp_path / "records.csv", tiny.make_classification_records()),
        "save_steps": 2,
    }
    uninterrupted = finetune("bert", output_dir=tmp_path / "uninterrupted", **shared_flags)
    resumed = finetune("bert", resume_from_checkpoint=tmp_path / "uninterrupted" / "checkpoint-2", **shared_flags)
    assert_same_weights(tmp_path / "out", tmp_path / "uninterrupted")
    assert resumed["base_eval_loss"] == uninterrupted["base_eval_loss"]


@pytest.fixture
def stored_checkpoint(tmp_path, monkeypatch, request):
    """Copy the sample checkpoints, their base model and their data to the relative paths that they record."""
    shutil.copytree(request.path.parent / "stored", tmp_path / "stored")
    monkeypatch.chdir(tmp_path / "stored")
    return tmp_path / "stored" / "run" / "checkpoint-2"


def test_format_1_checkpoint_resumes(stored_checkpoint):
    results = run_finetune(["--resume_from_checkpoint", "run/checkpoint-2"])
    expected = json.loads((stored_checkpoint.parents[1] / "unbroken.json").read_text())
    assert (results["steps"], results["eval_loss"]) == (4, pytest.approx(expected["eval_loss"], abs=1e-3))


def test_format_2_checkpoint_resumes(stored_checkpoint):
    results = run_finetune(["--resume_from_checkpoint", "run-2/checkpoint-2"])
    assert (results["steps"], results["eval_loss"]) == (4, pytest.approx(5.3543, abs=1e-3))


def test_format_3_checkpoint_resumes(stored_checkpoint):
    results = run_finetune(["--resume_from_checkpoint", "run-3/checkpoint-2"])
    assert (results["steps"], results["eval_loss"]) == (4, pytest.approx(5.3597, abs=1e-3))


@pytest.mark.parametrize(("run", "field"), [("run", "fixed"), ("run-2", "fixed"), ("run-3", "invariants")])
def test_every_stored_invariant_is_checked_and_an_unknown_one_is_rejected(stored_checkpoint, run, field):
    path = Path(run, "checkpoint-2", "kuramoto_run.json")
    record = json.loads(path.read_text())
    assert {"train_checksum", "total_batch_size", "optim"} <= RunRecord.load(path.parent).invariants.keys()
    with pytest.raises(UserError, match="total_batch_size changed"):
        run_finetune(["--resume_from_checkpoint", path.parent, "--per_device_train_batch_size", 3])
    path.write_text(json.dumps(record | {field: record[field] | {"the batch size": 2}}))
    with pytest.raises(UserError, match=r"unknown invariant.*the batch size"):
        run_finetune(["--resume_from_checkpoint", path.parent])


def test_format_1_checkpoint_resumes_twice(stored_checkpoint):
    run_finetune(["--resume_from_checkpoint", "run/checkpoint-2"])
    assert run_finetune(["--resume_from_checkpoint", "run/checkpoint-4", "--max_steps", "5"])["steps"] == 5


def test_checkpoint_cannot_enable_remote_code_and_a_newer_format_is_rejected(stored_checkpoint):
    file = stored_checkpoint / "kuramoto_run.json"
    record = json.loads(file.read_text())
    file.write_text(json.dumps(record | {"flags": {"trust_remote_code": True, "push_to_hub": True, "seed": 1}}))
    assert RunRecord.load(stored_checkpoint).flags == {"seed": 1}
    file.write_text(json.dumps(record | {"version": 4}))
    with pytest.raises(UserError, match="version 4"):
        run_finetune(["--resume_from_checkpoint", "run"])
