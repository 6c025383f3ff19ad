import dataclasses

import pytest
import torch
from transformers import PreTrainedConfig, TrainingArguments

from kuramoto_hf import cli
from kuramoto_hf.runtime.precision import ComputeSettings
from kuramoto_hf.training.arguments import build_arguments, create_training_parser
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny


def parse_flags(*argv):
    return create_training_parser("kuramoto finetune").parse_explicit_arguments([str(item) for item in argv])


def test_every_training_argument_is_a_flag():
    flags = create_training_parser("").actions_by_flag
    assert [item.name for item in dataclasses.fields(TrainingArguments) if f"--{item.name}" not in flags] == []


def test_help_names_trainer_flags_and_help_all_describes_them(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["finetune", "--help"])
    text = capsys.readouterr().out
    assert text.index("--prompt_column") < text.index("--adam_epsilon")
    assert "ADAM_EPSILON" not in text
    with pytest.raises(SystemExit, match="0"):
        cli.main(["finetune", "--help_all"])
    assert "ADAM_EPSILON" in capsys.readouterr().out


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    assert "--trust_remote_code" in capsys.readouterr().out


def test_internal_value_error_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("kuramoto_hf.cli.finetune.finetune", lambda _: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        cli.main(["finetune"])


def test_yaml_matches_flags_and_the_command_line_overrides_it(tmp_path):
    file = tmp_path / "run.YAML"
    lines = [
        "\ufefflearning_rate: 1e-3  # a string to YAML 1.1",
        "eval_strategy: no",
        "run_name: 007",
        "layers: [2, -1]",
        "frustrated: yes",
        "report_to: [tensorboard, wandb]",
        "lr_scheduler_kwargs: {num_cycles: 2}",
        "max_steps: 5",
        "seed:",
    ]
    file.write_bytes("\r\n".join(lines).encode())
    flags = "--learning_rate 1e-3 --eval_strategy no --run_name 007 --layers 2 -1 --frustrated --max_steps 9"
    expected = parse_flags(*flags.split(), "--report_to", "tensorboard", "wandb")
    explicit = parse_flags(file, "--max_steps", 9)
    assert explicit == parse_flags("--max_steps", 9, "--config", file)
    assert build_arguments(explicit).training.lr_scheduler_kwargs == {"num_cycles": 2}
    del explicit["lr_scheduler_kwargs"]
    assert explicit == expected
    assert (explicit["learning_rate"], explicit["layers"], explicit["frustrated"]) == (1e-3, ["2", "-1"], True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate: 1", "Did you mean --learning_rate"),
        ("seed: 1\nseed: 2", "seed is set twice"),
        ("seed: many", "--seed: invalid int"),
        ("- seed", "expected lines such as"),
        ("seed: [1", "line 1"),
    ],
)
def test_invalid_yaml_error_names_the_file_and_the_cause(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=rf"(?s)run\.yaml: .*{message}"):
        parse_flags(tmp_path / "run.yaml")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"learning_rat": 1}, "Did you mean --learning_rate"),
        ({"do_train": False}, "kuramoto evaluate"),
        ({"prediction_loss_only": True}, "is not supported"),
        ({"hub_private_repo": True}, "requires --push_to_hub"),
        ({"save_steps": 2, "save_strategy": "epoch"}, "--save_steps is not supported"),
        ({"warmup_steps": 2, "lr_scheduler_type": "constant"}, "--warmup_steps is not supported"),
        ({"task": "poetry"}, "causal_lm"),
        ({"learning_rate": "nan"}, "--learning_rate must be a positive"),
        ({"prompt_column": "query"}, "Its columns are: 'prompt', 'completion'"),
        ({"prompt_column": "prompt", "completion_column": "Prompt"}, "twice"),
        ({"prompt_column": "prompt", "label_column": "completion"}, "No task"),
        ({"train_file": "absent.csv"}, "No such file"),
        ({"layers": [1, 7]}, "7"),
        ({"H": 0}, "H"),
        ({"max_length": 999}, "limit of 256"),
        ({"task": "seq2seq"}, "'llama' does not support the task seq2seq"),
        ({"metric_for_best_model": "accuracy"}, "loss, perplexity"),
        ({"report_to": "nowhere"}, "tensorboard"),
        ({"resume_from_checkpoint": []}, "no checkpoint"),
        ({"text_column": "prompt", "prompt_template": "Q: {prompt}"}, "--prompt_template"),
        ({"model": "absent"}, "absent"),
        ({"model_name_or_path": "not a name"}, "not a name"),
        ({"lr_scheduler_type": "zigzag"}, "zigzag"),
        (
            {"load_best_model_at_end": True, "eval_steps": 2, "save_steps": 3, "keep_best": None},
            "load_best_model_at_end",
        ),
    ],
)
def test_user_error_prints_one_line_before_weights_are_loaded(
    flags, monkeypatch, capsys, tmp_path, overrides, expected
):
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", lambda *_, **__: pytest.fail("loaded"))
    with pytest.raises(SystemExit, match="1"):
        cli.main(["finetune", *flags(**overrides)])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert expected in line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("model", "header", "overrides", "task", "columns"),
    [
        ("llama", "text", {}, "causal_lm", {"text": ["text"]}),
        ("llama", "id Question Answer", {}, "causal_lm", {"prompt": ["Question"], "completion": ["Answer"]}),
        (
            "t5",
            "instruction input output",
            {},
            "seq2seq",
            {"prompt": ["instruction", "input"], "completion": ["output"]},
        ),
        ("llama", "text label", {}, "sequence_classification", {"text": ["text"], "label": ["label"]}),
        ("llama", "text label", {"task": "causal_lm"}, "causal_lm", {"text": ["text"]}),
        ("bert", "text category", {}, "sequence_classification", {"text": ["text"], "label": ["category"]}),
        ("llama", "prompt completion", {"text_column": "prompt"}, "causal_lm", {"text": ["prompt"]}),
    ],
)
def test_task_is_detected_from_the_model_and_the_columns(job, tmp_path, model, header, overrides, task, columns):
    records = [
        {name: f"value {number % (2 if index else 9)}" for index, name in enumerate(header.split())}
        for number in range(9)
    ]
    records = [
        record | {"Question": f"q{number}"} if "id" in record else record for number, record in enumerate(records)
    ]
    selected = job(model, train_file=tiny.write_records(tmp_path / "records.csv", records), **overrides).task
    assert (selected.name, selected.columns) == (task, columns)


def test_ambiguous_category_column_requires_a_task_flag(job, tmp_path):
    file = tiny.write_records(tmp_path / "records.csv", [{"text": "a", "category": "news"}])
    with pytest.raises(UserError, match="--task causal_lm"):
        job(train_file=file)


@pytest.mark.parametrize(
    ("native", "flags", "stored", "mixed", "weights"),
    [
        (False, {}, torch.bfloat16, "no", torch.float32),
        (True, {}, torch.bfloat16, "bf16", torch.bfloat16),
        (True, {}, torch.float32, "bf16", torch.float32),
        (True, {"bf16": False}, torch.bfloat16, "no", torch.float32),
        (True, {"dtype": "float32"}, torch.bfloat16, "no", torch.float32),
        (False, {"dtype": "bfloat16"}, torch.float32, "bf16", torch.bfloat16),
    ],
)
def test_default_precision_depends_on_the_cpu(monkeypatch, native, flags, stored, mixed, weights):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    arguments = build_arguments({"use_cpu": True} | flags)
    assert arguments.training.mixed_precision == mixed
    assert (
        ComputeSettings(torch.device("cpu"), mixed).resolve_base_dtype(
            arguments.model.dtype, PreTrainedConfig(dtype=stored)
        )
        == weights
    )


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"per_device_train_batch_size": 2}, 8),
        ({"per_device_train_batch_size": 64}, 64),
        ({"per_device_train_batch_size": 64, "per_device_eval_batch_size": 3}, 3),
    ],
)
def test_evaluation_batches_are_as_large_as_training_batches(overrides, expected):
    assert build_arguments(overrides).training.per_device_eval_batch_size == expected
