"""The commands on a GPU, compared with the CPU."""

import csv
import signal

import pytest
import torch

from kuramoto_hf import cli
from kuramoto_hf.cli import evaluate
from kuramoto_hf.training.trainer import TaskTrainer
from tests.kuramoto import tiny
from tests.kuramoto.inference.test_specification import CASES
from tests.kuramoto.results import assert_same_weights, get_logged_values
from tests.linsys.support import needs_cuda

pytestmark = needs_cuda
ON_GPU = {"use_cpu": None}
COUPLED = {"couple_tokens": True, "gain": 16}


@pytest.mark.parametrize("coupled", [{}, COUPLED], ids=["reference", "coupled"])
@pytest.mark.parametrize("name", CASES)
def test_every_task_matches_the_cpu(finetune, skip_improvement_check, tmp_path, name, coupled):
    model, records, overrides, _ = CASES[name]
    train, validation = (
        tiny.write_records(tmp_path / "train.jsonl", records),
        tiny.write_records(tmp_path / "validation.jsonl", records[1::4]),
    )
    flags = {"train_file": train, "validation_file": validation, **overrides, **coupled}
    trained = finetune(model, **flags, **ON_GPU)
    assert trained["eval_loss"] != trained["base_eval_loss"]
    argv = [str(tmp_path / "out"), "--test_file", str(validation)]
    for device in [], ["--use_cpu"]:
        assert evaluate.main(argv + device)["eval_loss"] == pytest.approx(trained["eval_loss"], rel=1e-3)
    if name != "text":
        cli.main(["predict", argv[0], "--input_file", str(validation), "--output_file", str(tmp_path / "new.csv")])
        with (tmp_path / "new.csv").open(encoding="utf-8-sig", newline="") as file:
            assert len(list(csv.DictReader(file))) == len(records[1::4])


@pytest.mark.parametrize("coupled", [{}, COUPLED], ids=["reference", "coupled"])
@pytest.mark.parametrize(
    "overrides",
    [{}, {"dtype": None}, {"dtype": "bfloat16"}, {"dtype": "float16"}, {"gradient_checkpointing": True}],
    ids=str,
)
def test_each_precision_learns_as_much_as_the_cpu(finetune, tmp_path, overrides, coupled):
    flags = {"max_steps": 20, "learning_rate": 1e-3, **coupled}
    expected = finetune(output_dir=tmp_path / "cpu", **flags)
    actual = finetune(**flags, **overrides, **ON_GPU)
    gain = expected["base_eval_loss"] - expected["eval_loss"]
    assert actual["base_eval_loss"] - actual["eval_loss"] == pytest.approx(gain, rel=0.25)


@pytest.mark.slow
def test_compiled_layers_match_eager_layers(finetune, tmp_path):
    for name in "yes", "no":
        finetune(output_dir=tmp_path / name, compile_layers=name, logging_steps=1, **ON_GPU)
    assert get_logged_values(tmp_path / "yes", "loss") == pytest.approx(
        get_logged_values(tmp_path / "no", "loss"), rel=1e-3
    )


@pytest.mark.parametrize("overrides", [{"model": "gpt2", "base_dropout": True}, COUPLED], ids=["dropout", "coupled"])
def test_interrupted_run_resumes_to_the_same_weights(finetune, tmp_path, monkeypatch, overrides):
    flags, compute = {"max_steps": 8, **overrides, **ON_GPU}, TaskTrainer.compute_loss
    finetune(output_dir=tmp_path / "uninterrupted", **flags)

    def send_signal_then_call(trainer, *args, **kwargs):
        if trainer.state.global_step == 4:
            signal.raise_signal(signal.SIGINT)
        return compute(trainer, *args, **kwargs)

    monkeypatch.setattr(TaskTrainer, "compute_loss", send_signal_then_call)
    with pytest.raises(SystemExit):
        finetune(**flags)
    cli.main(["finetune", "--resume_from_checkpoint", str(tmp_path / "out" / "checkpoint-5")])
    assert_same_weights(tmp_path / "out", tmp_path / "uninterrupted", atol=1e-5)


def test_image_classifier_trains(finetune, tmp_path):
    results = finetune(
        "vit", train_file=tiny.write_images(tmp_path / "images"), dtype=None, **tiny.TRAINING_FLAGS, **ON_GPU
    )
    assert results["eval_accuracy"] == 1


def test_generate_inspect_and_compare_run(finetune, flags, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finetune(**COUPLED, **ON_GPU)
    torch.cuda.reset_peak_memory_stats()
    capsys.readouterr()
    cli.main(["generate", "out", "--prompt", "red cat?", "--max_new_tokens", "8"])
    assert capsys.readouterr().out
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()
    cli.main(["inspect", "out", "--text", "red cat?"])
    assert "model.layers.0" in capsys.readouterr().out
    cli.main(["compare", *flags(output_dir="table", trials=1, points=1, dtype=None, **ON_GPU)])
    assert "LoRA" in capsys.readouterr().out
