"""A run loses no data, leaves no temporary files, and validates its automatic choices."""

import pkgutil
import re
import resource
import signal
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
import torch

from kuramoto_hf import cli, load_kuramoto
from kuramoto_hf.preprocessing import scratch
from kuramoto_hf.runtime import precision
from kuramoto_hf.training import job as job_module
from kuramoto_hf.training.callbacks import Ranking
from kuramoto_hf.training.job import Job
from kuramoto_hf.training.run import NoImprovementError
from kuramoto_hf.training.trainer import TaskTrainer
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny
from tests.kuramoto.results import (
    assert_same_weights,
    compute_completion_loss,
    get_logged_values,
    read_files,
    read_json,
)

COMMAND_DEFAULTS = {"keep_best": None, "ramp_steps": None}


def test_concurrent_run_in_the_same_directory_is_rejected(finetune, monkeypatch, output_directory):
    load_model = Job.load_model

    def start_second_run(job):
        with pytest.raises(UserError, match="Another run is using"):
            finetune(overwrite_output_dir=True)
        return load_model(job)

    monkeypatch.setattr(Job, "load_model", start_second_run)
    assert finetune(max_steps=1) == read_json(output_directory / "all_results.json")


def test_repo_with_another_model_is_rejected_before_weights_are_loaded(hub, models, finetune, monkeypatch):
    hub.publish("someone/llama", models / "llama")
    monkeypatch.setattr(Job, "load_model", lambda _: pytest.fail("loaded"))
    with pytest.raises(UserError, match="someone/llama"):
        finetune(push_to_hub=True, hub_model_id="someone/llama")


def test_scratch_directory_of_a_killed_run_is_removed_and_that_of_a_live_run_is_kept():
    with scratch.create_scratch_directory() as live:
        (killed := live.with_name(f"{scratch.PREFIX}killed")).mkdir()
        for directory in live, killed:
            (directory / "records.arrow").write_text("private")
        with scratch.create_scratch_directory():
            assert ((live / "records.arrow").exists(), killed.exists()) == (True, False)
    assert not live.exists()


def test_signal_during_preprocessing_leaves_no_files(flags, monkeypatch, output_directory):
    monkeypatch.setattr(job_module, "format_data_summary", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        cli.main(["finetune", *flags()])
    assert not list(Path(datasets.config.HF_DATASETS_CACHE).glob(f"{scratch.PREFIX}*"))
    assert not output_directory.exists()


def test_ramp_limits_the_default_schedule_but_not_an_explicit_one(finetune, output_directory):
    shared_flags = {"ramp_steps": None, "learning_rate": 0.008, "logging_steps": 1, "overwrite_output_dir": True}
    finetune(**shared_flags)
    assert get_logged_values(output_directory, "learning_rate") == pytest.approx([0.001, 0.002, 0.003, 0.002])
    finetune(**shared_flags, lr_scheduler_type="constant")
    assert get_logged_values(output_directory, "learning_rate") == [0.008] * 4


def test_best_evaluated_weights_are_saved(finetune, output_directory, tmp_path, monkeypatch):
    finish_step = TaskTrainer.finish_step

    def corrupt_last_step(trainer):
        for parameter in trainer.model.parameters():
            if parameter.requires_grad and trainer.state.global_step == 12:
                parameter.data.add_(torch.randn_like(parameter))
        finish_step(trainer)

    monkeypatch.setattr(TaskTrainer, "finish_step", corrupt_last_step)
    records = tiny.make_pair_records()[::6]
    validation_file = tiny.write_records(tmp_path / "validation.csv", records)
    results = finetune(**COMMAND_DEFAULTS, max_steps=12, validation_file=validation_file)
    losses = get_logged_values(output_directory, "eval_loss")
    assert (results["best_step"], results["steps"]) == (9, 12)
    assert results["eval_loss"] == min(losses) < losses[-1]
    assert compute_completion_loss(output_directory, records) == pytest.approx(results["eval_loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("majority_count", "metrics", "other", "expected"),
    [
        (50, (0.9, 2.0), (0.8, 0.5), True),  # The loss may rise while the accuracy improves.
        (50, (0.8, 0.4), (0.8, 0.5), True),
        (50, (0.8, 0.5), (0.8, 0.5), False),
        (50, (float("nan"), 0.0), (0.5, 1.0), False),
        (50, (0.9, float("nan")), (0.5, 1.0), False),
        (50, (0.3, 0.8), (0.5, 0.9), False),  # Neither has a lower loss than a constant prediction.
        (95, (0.92, 0.11), (0.95, 0.35), True),
        (95, (0.92, 0.11), (0.96, 0.18), True),
        (95, (0.92, 0.11), (0.99, 0.18), False),
    ],
)
def test_classifier_ranking_prefers_the_model_that_learned(majority_count, metrics, other, expected):
    ranking = Ranking.from_class_labels([0] * majority_count + [1] * (100 - majority_count))
    metrics, other = ({"eval_accuracy": accuracy, "eval_loss": loss} for accuracy, loss in (metrics, other))
    assert ranking.is_better(metrics, other) == expected


def test_model_that_learned_a_rare_class_beats_a_majority_head(finetune, output_directory, tmp_path, monkeypatch):
    # Texts with "!" are spam in two of three training records, and in two of five validation records.
    train = [{"text": f"!!!! {index}", "label": "spam" if index % 3 else "ham"} for index in range(30)]
    train += [{"text": f"hello {index}", "label": "ham"} for index in range(90)]
    validation = [{"text": f"!!!! {index}", "label": "spam" if index < 42 else "ham"} for index in range(40, 45)]
    validation += [{"text": f"hello {index}", "label": "ham"} for index in range(100, 135)]
    load_model = Job.load_model

    def load_majority_head(job):
        model = load_model(job)
        model.classifier.weight.data.zero_()
        model.classifier.bias.data.copy_(torch.tensor([0.5, -0.5]))
        return model

    monkeypatch.setattr(Job, "load_model", load_majority_head)
    results = finetune(
        "bert",
        train_file=tiny.write_records(tmp_path / "train.csv", train),
        validation_file=tiny.write_records(tmp_path / "validation.csv", validation),
        **COMMAND_DEFAULTS | tiny.TRAINING_FLAGS,
    )
    assert results["base_eval_accuracy"] == 0.95 > results["eval_accuracy"]
    assert results["eval_loss"] < 0.15 < results["base_eval_loss"]
    assert results["eval_loss"] == min(get_logged_values(output_directory, "eval_loss"))


def maximize_loss(monkeypatch):
    compute_loss = TaskTrainer.compute_loss
    monkeypatch.setattr(TaskTrainer, "compute_loss", lambda *args, **kwargs: -compute_loss(*args, **kwargs))


@pytest.mark.parametrize("keep_best", [True, False])
def test_run_without_improvement_fails_and_saves_no_adapter(
    hub, flags, output_directory, monkeypatch, capsys, keep_best
):
    maximize_loss(monkeypatch)
    with pytest.raises(SystemExit, match="1"):
        cli.main(["finetune", *flags(keep_best=keep_best, push_to_hub=True, hub_model_id="someone/blocks")])
    assert re.search(r"did not improve.*checkpoint-4", capsys.readouterr().err)
    assert not [name for name in hub.repos["someone/blocks"].files if "adapter" in name]
    assert [path.name for path in output_directory.iterdir()] == ["checkpoint-4"]
    with pytest.raises((UserError, FileNotFoundError), match="adapter_config"):
        load_kuramoto(output_directory)


@pytest.mark.parametrize("overrides", [{}, {"max_steps": 6, "save_steps": 1}, {"save_strategy": "no"}], ids=str)
def test_overwriting_run_without_improvement_changes_no_file(finetune, output_directory, monkeypatch, overrides):
    finetune(save_steps=2)
    expected = read_files(output_directory)
    maximize_loss(monkeypatch)
    with pytest.raises(NoImprovementError, match="is unchanged"):
        finetune(**COMMAND_DEFAULTS, **overrides, overwrite_output_dir=True)
    assert read_files(output_directory) == expected


def test_run_on_mislabeled_data_does_not_replace_a_classifier(finetune, output_directory, tmp_path):
    records, permutation = tiny.make_classification_records(), {"no": "maybe", "maybe": "yes", "yes": "no"}
    file = tiny.write_records(tmp_path / "train.csv", records)
    mislabeled = [record | {"label": permutation[record["label"]]} for record in records]
    shared_flags = COMMAND_DEFAULTS | {"validation_file": file, "max_steps": 40, "overwrite_output_dir": True}
    assert finetune("bert", train_file=file, **shared_flags)["eval_accuracy"] > 0.8
    expected = read_files(output_directory)
    with pytest.raises(NoImprovementError):
        finetune("bert", train_file=tiny.write_records(tmp_path / "mislabeled.csv", mislabeled), **shared_flags)
    assert read_files(output_directory) == expected


@pytest.mark.parametrize("failing_file", ["adapter_model.safetensors", "optimizer.pt", "tokenizer.json"])
def test_write_failure_prints_one_line_and_keeps_the_adapter(
    finetune, flags, output_directory, monkeypatch, capsys, failing_file
):
    finetune(max_steps=2)
    expected, limits = read_files(output_directory), resource.getrlimit(resource.RLIMIT_FSIZE)
    # Each of these files is written by another library, with its own exception type.
    target = {
        "adapter_model.safetensors": "kuramoto_hf.training.trainer.TaskTrainer.save_model",
        "optimizer.pt": "torch.save",
        "tokenizer.json": "transformers.TokenizersBackend._save_pretrained",
    }[failing_file]
    original = pkgutil.resolve_name(target)

    def call_with_size_limit(*args, **kwargs):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            return original(*args, **kwargs)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(target, call_with_size_limit)
    capsys.readouterr()
    with pytest.raises(SystemExit, match="1"):
        cli.main(["finetune", *flags(max_steps=2, overwrite_output_dir=True)])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert read_files(output_directory) == expected


def test_zero_3_saves_the_trainable_parameters_without_gathering_the_base(job, tmp_path):
    opened_job = job()
    trainer = opened_job.create_trainer(model := opened_job.load_model())
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    state_dict = {name: parameter.data.normal_().clone() for name, parameter in trainable.items()}
    trainer.save_model(str(tmp_path / "expected"))
    for index, parameter in enumerate(model.parameters()):  # As ZeRO-3 partitions them.
        parameter.ds_id, parameter.ds_shape, parameter.ds_numel = index, parameter.shape, parameter.numel()
        parameter.data = torch.empty(0)

    def gather_state_dict(exclude_frozen_parameters=False):
        assert exclude_frozen_parameters
        return state_dict

    config = {"zero_optimization": {"stage": 3}}
    trainer.deepspeed = SimpleNamespace(config=config, _zero3_consolidated_16bit_state_dict=gather_state_dict)
    trainer.is_deepspeed_enabled = True
    trainer.save_model(str(tmp_path / "partitioned"))
    assert_same_weights(tmp_path / "partitioned", tmp_path / "expected")
    load_kuramoto(tmp_path / "partitioned")


@pytest.mark.parametrize("stored_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("offset", [0, 3000])
def test_bfloat16_is_chosen_only_if_it_preserves_the_loss(job, tmp_path, monkeypatch, offset, stored_dtype):
    # Adding a constant to every logit changes nothing, until bfloat16 rounds away their differences.
    model = tiny.build_causal_lm("phi", initializer_range=0.05)
    torch.nn.init.normal_(model.lm_head.weight, std=0.3)
    model.lm_head.bias.data += offset
    model.to(stored_dtype).save_pretrained(tmp_path / "phi")
    tiny.build_tokenizer().save_pretrained(tmp_path / "phi")
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda use_cpu: True)

    def evaluate_with_dtype(dtype):
        opened_job = job(model_name_or_path=tmp_path / "phi", dtype=dtype)
        trainer = opened_job.create_trainer(opened_job.load_model())
        return trainer.evaluate()["eval_loss"], trainer.accelerator.mixed_precision

    loss, mixed_precision = evaluate_with_dtype(None)
    assert mixed_precision == ("no" if offset else "bf16")
    assert loss == pytest.approx(evaluate_with_dtype("float32")[0], abs=0.02)


def test_bfloat16_check_supports_a_model_without_a_separate_backbone(job, monkeypatch):
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda use_cpu: True)
    opened_job = job("t5", dtype=None)
    assert opened_job.create_trainer(opened_job.load_model()).evaluate()["eval_loss"] > 0


def test_random_draws_depend_only_on_the_global_step(finetune, monkeypatch):
    draws, load_model = [], Job.load_model

    def load_recording_model(job):
        model = load_model(job)
        layer = model.get_base_model().model.layers[0]
        layer.register_forward_pre_hook(lambda *_: draws.append(torch.rand(()).item()) if layer.training else None)
        return model

    monkeypatch.setattr(Job, "load_model", load_recording_model)
    finetune(max_steps=2, gradient_accumulation_steps=2)
    assert len(set(draws)) == 2 < len(draws)
