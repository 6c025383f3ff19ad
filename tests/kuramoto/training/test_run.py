import ast
import io
import json
import re
import shlex
import string

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import f1_score
from transformers import (
    AutoTokenizer,
    M2M100Config,
    M2M100ForConditionalGeneration,
    NllbTokenizer,
    ViTImageProcessorPil,
)

from kuramoto_hf import cli, load_kuramoto
from kuramoto_hf.tasks.causal import CausalTask
from kuramoto_hf.training.checkpointing import RunRecord
from kuramoto_hf.training.job import Job
from kuramoto_hf.training.optimizer import HEAD_LEARNING_RATE, LEARNING_RATES
from kuramoto_hf.training.trainer import TaskTrainer
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny
from tests.kuramoto.results import (
    assert_same_weights,
    compute_completion_loss,
    get_logged_values,
    load_weights,
    read_files,
)


@pytest.fixture
def loaded_model(monkeypatch):
    """The model that the command trains, and a copy of its frozen tensors from before training."""
    captured, load = {}, Job.load_model

    def record_call(job):
        model = captured["model"] = load(job)
        trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
        tensors = [*model.named_parameters(), *model.named_buffers()]
        captured["frozen"] = {name: value.clone() for name, value in tensors if name not in trained}
        return model

    monkeypatch.setattr(Job, "load_model", record_call)
    return captured


def assert_base_unchanged(loaded_model):
    current = dict([*loaded_model["model"].named_parameters(), *loaded_model["model"].named_buffers()])
    torch.testing.assert_close(
        {name: current[name] for name in loaded_model["frozen"]}, loaded_model["frozen"], rtol=0, atol=0
    )


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_saved_adapter_reproduces_the_validation_loss(finetune, loaded_model, output_directory, tmp_path, model):
    validation = tiny.make_pair_records()[::6]
    results = finetune(
        model, max_steps=12, validation_file=tiny.write_records(tmp_path / "validation.csv", validation), layers=[0, -1]
    )
    assert results == json.loads((output_directory / "all_results.json").read_text())
    assert results["eval_loss"] < results["base_eval_loss"] - 0.1
    assert compute_completion_loss(output_directory, validation) == pytest.approx(results["eval_loss"], abs=1e-5)
    assert_base_unchanged(loaded_model)
    assert load_kuramoto(output_directory).config.use_cache


def test_printed_usage_quotes_the_output_directory(finetune, tmp_path, capsys):
    directory = tmp_path / 'it\'s "my" $(run) \\n'
    finetune(output_dir=directory, max_steps=1)
    lines = capsys.readouterr().out.splitlines()
    assert {"Prompt:", "Before:", "After:"} <= set(lines)
    call = ast.parse(lines[lines.index("Load it with:") + 1].strip()).body[1].value
    assert (call.func.id, ast.literal_eval(call.args[0])) == ("load_kuramoto", str(directory))
    cli.main([*shlex.split(lines[-1])[1:], "--max_new_tokens", "2"])
    assert capsys.readouterr().out


def test_fast_paths_checkpointing_and_accumulation_give_the_same_update(finetune, tmp_path):
    shared_flags = {"optim": "sgd", "learning_rate": 0.5, "logging_steps": 1}
    finetune(output_dir=tmp_path / "reference", shortcuts=False, **shared_flags)
    variants = {
        "shortcuts": {},
        "checkpointed": {"gradient_checkpointing": True},
        "accumulated": {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
    }
    for name, overrides in variants.items():
        finetune(output_dir=tmp_path / name, **shared_flags | overrides)
        assert_same_weights(tmp_path / name, tmp_path / "reference", atol=1e-5)
        for metric_name in "loss", "learning_rate", "grad_norm":
            assert get_logged_values(tmp_path / name, metric_name) == pytest.approx(
                get_logged_values(tmp_path / "reference", metric_name), rel=1e-4
            )


@pytest.mark.parametrize("checkpointing", [False, True])
def test_no_gradient_is_computed_below_the_first_block(finetune, monkeypatch, checkpointing):
    requires_grad, losses = set(), CausalTask.compute_losses

    def record_call(task, model, *args):
        layer = model.get_base_model().model.layers[0]
        with layer.register_forward_hook(lambda _, __, output: requires_grad.add(output.requires_grad)):
            return losses(task, model, *args)

    monkeypatch.setattr(CausalTask, "compute_losses", record_call)
    finetune(layers=1, max_steps=1, gradient_checkpointing=checkpointing)
    assert requires_grad == {False}


def test_validation_loss_is_independent_of_batching(finetune, pairs_file, tmp_path):
    overrides = {
        "per_device_eval_batch_size": 7,
        "dataloader_drop_last": True,
        "train_sampling_strategy": "group_by_length",
    }
    results = finetune(validation_file=pairs_file, max_steps=1, **overrides)
    assert results["eval_samples"] == 40
    assert results["eval_loss"] == pytest.approx(
        compute_completion_loss(tmp_path / "out", tiny.make_pair_records()), abs=1e-5
    )


def test_load_best_model_at_end_saves_the_best_checkpoint(finetune, skip_improvement_check, output_directory, tmp_path):
    validation = tiny.make_pair_records()[:3]
    schedule_flags = {
        "eval_strategy": "steps",
        "eval_steps": 4,
        "save_steps": 4,
        "save_total_limit": 9,
        "learning_rate": 0.05,
    }
    file = tiny.write_records(tmp_path / "validation.csv", validation)
    # The highest loss counts as the best, so that the best checkpoint is not the last. It cannot improve on step 0.
    results = finetune(
        max_steps=16, validation_file=file, load_best_model_at_end=True, greater_is_better=True, **schedule_flags
    )
    losses = [compute_completion_loss(output_directory / f"checkpoint-{step}", validation) for step in (4, 8, 12, 16)]
    assert losses == pytest.approx(get_logged_values(output_directory, "eval_loss")[1:5], abs=1e-5)
    assert results["eval_loss"] == pytest.approx(losses[0], abs=1e-5)
    assert compute_completion_loss(output_directory, validation) == losses[0] > losses[-1] + 0.1
    best = json.loads((output_directory / "checkpoint-16" / "trainer_state.json").read_text())["best_model_checkpoint"]
    assert best == str(output_directory / "checkpoint-4")


@pytest.mark.parametrize("model", ["bert", "llama"])
def test_text_classifier_is_saved_with_its_head_and_labels(finetune, loaded_model, output_directory, tmp_path, model):
    records = tiny.make_classification_records()
    file = tiny.write_records(tmp_path / "records.csv", records)
    results = finetune(model, train_file=file, validation_file=file, max_steps=15, per_device_train_batch_size=8)
    assert results["eval_accuracy"] > results["base_eval_accuracy"] + 0.2
    assert_base_unchanged(loaded_model)
    reloaded, tokenizer = load_kuramoto(output_directory), AutoTokenizer.from_pretrained(output_directory)
    logits = reloaded(**tokenizer([record["text"] for record in records], padding=True, return_tensors="pt")).logits
    predictions, references = (
        [reloaded.config.id2label[int(index)] for index in logits.argmax(1)],
        [record["label"] for record in records],
    )
    assert f1_score(references, predictions, average="macro") == pytest.approx(results["eval_macro_f1"])
    loss = torch.nn.functional.cross_entropy(
        logits, torch.tensor([reloaded.config.label2id[name] for name in references])
    )
    assert loss.item() == pytest.approx(results["eval_loss"], abs=1e-5)


@pytest.mark.parametrize("model", ["vit", "resnet"])
def test_image_classifier_is_saved_with_its_head_and_processor(
    finetune, loaded_model, output_directory, tmp_path, model
):
    directory = tiny.write_images(tmp_path / "images")
    results = finetune(model, train_file=directory, validation_split_percentage=25, max_steps=30, learning_rate=0.02)
    assert results["eval_accuracy"] == 1 > results["base_eval_accuracy"]
    assert_base_unchanged(loaded_model)
    reloaded, processor = load_kuramoto(output_directory), ViTImageProcessorPil.from_pretrained(output_directory)
    logits = reloaded(**processor(Image.open(directory / "green" / "0.png"), return_tensors="pt")).logits
    assert reloaded.config.id2label[int(logits.argmax())] == "green"


def test_seq2seq_loss_matches_the_model_and_metrics_match_their_records(finetune, job, output_directory, pairs_file):
    results = finetune("t5", validation_file=pairs_file, max_eval_samples=9, max_steps=8)
    assert results["eval_loss"] < results["base_eval_loss"]
    assert {"base_eval_bleu", "eval_bleu", "eval_chrf"} <= results.keys()
    opened_job = job("t5", validation_file=pairs_file, max_eval_samples=9)
    batch = opened_job.task.collate(list(opened_job.splits.validation))
    assert load_kuramoto(output_directory)(**batch).loss.item() == pytest.approx(results["eval_loss"], abs=1e-5)
    perfect = np.pad(batch["labels"].numpy(), [(0, 0), (2, 0)])  # After the confidence and the end flag.
    assert opened_job.task.compute_metrics(0, perfect, opened_job.splits.validation) == pytest.approx(
        {"bleu": 100, "chrf": 100, "exact_match": 1}
    )
    assert opened_job.task.compute_metrics(0, perfect[::-1], opened_job.splits.validation)["exact_match"] < 0.2


def test_multilingual_model_requires_and_saves_its_languages(
    finetune, skip_improvement_check, output_directory, tmp_path, capsys
):
    vocabulary = {
        token: index for index, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", *string.printable[:94]])
    }
    tokenizer = NllbTokenizer(vocab=vocabulary, merges=[], extra_special_tokens=["eng_Latn", "deu_Latn", "fra_Latn"])
    sizes = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    M2M100ForConditionalGeneration(M2M100Config(vocab_size=128, **sizes)).save_pretrained(tmp_path / "nllb")
    tokenizer.save_pretrained(tmp_path / "nllb")
    with pytest.raises(UserError, match=r"--target_lang, each one of: .*deu_Latn"):
        finetune(model_name_or_path=tmp_path / "nllb")
    finetune(model_name_or_path=tmp_path / "nllb", source_lang="fra_Latn", target_lang="deu_Latn", max_steps=1)
    assert re.search(r"fra_Latn.* -> \[\[deu_Latn", capsys.readouterr().out)
    saved = AutoTokenizer.from_pretrained(output_directory)
    assert saved.src_lang == "fra_Latn"
    assert load_kuramoto(output_directory).generation_config.forced_bos_token_id == saved.convert_tokens_to_ids(
        "deu_Latn"
    )


@pytest.mark.parametrize(
    ("overrides", "muon", "rates"),
    [
        ({}, True, {LEARNING_RATES["free"], HEAD_LEARNING_RATE}),
        ({"dynamics": "stable", "head_learning_rate": 0.1}, True, {LEARNING_RATES["stable"], 0.1}),
        ({"optim": "sgd", "learning_rate": 0.5}, False, {0.5, HEAD_LEARNING_RATE}),
    ],
)
def test_optimizer_and_learning_rates_follow_the_flags(job, tmp_path, overrides, muon, rates):
    opened_job = job(
        "bert",
        train_file=tiny.write_records(tmp_path / "records.csv", tiny.make_classification_records()),
        ramp_steps=4,
        **overrides,
    )
    trainer = opened_job.create_trainer(opened_job.load_model())
    trainer.create_optimizer_and_scheduler(8)
    groups = trainer.optimizer.param_groups
    assert any(group.get("muon") for group in groups) == muon
    assert {4 * group["lr"] for group in groups} == rates


def test_single_step_changes_the_blocks(finetune):
    results = finetune(max_steps=1)
    assert results["eval_loss"] != results["base_eval_loss"]


def test_encoder_is_rejected_for_causal_lm(finetune):
    with pytest.raises(UserError, match="causal"):
        finetune("bert")


@pytest.mark.parametrize("overrides", [{"dtype": "bfloat16"}, {"dtype": None, "bf16": True}])
def test_half_precision_trains_float32_blocks(finetune, output_directory, overrides):
    results = finetune(max_steps=8, **overrides)
    assert results["eval_loss"] < results["base_eval_loss"]
    assert {value.dtype for value in load_weights(output_directory).values()} == {torch.float32}


def test_training_continues_from_a_saved_adapter(finetune, output_directory, tmp_path):
    first = finetune(layers=1, prompt_template="Q: {prompt}")
    continuation_flags = {"model_name_or_path": output_directory, "output_dir": tmp_path / "more"}
    second = finetune(**continuation_flags)
    assert second["base_eval_loss"] == pytest.approx(first["eval_loss"], abs=1e-6)
    assert compute_completion_loss(tmp_path / "more", tiny.make_pair_records()) != compute_completion_loss(
        output_directory, tiny.make_pair_records()
    )
    assert load_weights(tmp_path / "more").keys() == load_weights(output_directory).keys()
    for override in {"H": 16}, {"layers": 2}:
        with pytest.raises(UserError, match=f"--{next(iter(override))}"):
            finetune(**continuation_flags, **override, overwrite_output_dir=True)


def test_saved_classifier_keeps_its_head_and_rejects_new_labels(
    finetune, skip_improvement_check, output_directory, tmp_path
):
    file = tiny.write_records(tmp_path / "records.csv", tiny.make_classification_records())
    first = finetune("bert", train_file=file)
    continuation_flags = {
        "model_name_or_path": output_directory,
        "output_dir": tmp_path / "more",
        "overwrite_output_dir": True,
    }
    assert finetune(train_file=file, **continuation_flags)["base_eval_loss"] == pytest.approx(
        first["eval_loss"], abs=1e-6
    )
    other = tiny.write_records(
        tmp_path / "other.csv",
        [record | {"label": record["label"] + "!"} for record in tiny.make_classification_records()],
    )
    with pytest.raises(UserError, match="labels"):
        finetune(train_file=other, **continuation_flags)
    with pytest.raises(UserError, match="causal_lm"):
        finetune(**continuation_flags)


def test_existing_adapter_is_replaced_only_by_a_finished_overwriting_run(finetune, output_directory, models):
    finetune(chat=True)
    (output_directory / "notes.txt").write_text("mine")
    before = read_files(output_directory)
    with pytest.raises(UserError, match="--overwrite_output_dir"):
        finetune()
    with pytest.raises(UserError, match="not finite"):
        finetune(overwrite_output_dir=True, learning_rate=1e38, warmup_steps=0, max_steps=9)
    assert read_files(output_directory) == before
    finetune(overwrite_output_dir=True, max_steps=2)
    assert [path.name for path in output_directory.glob("ch*")] == ["checkpoint-2"]
    assert (output_directory / "notes.txt").read_text() == "mine"
    with pytest.raises(UserError, match="whole model"):
        finetune(output_dir=models / "llama", overwrite_output_dir=True)


def test_non_finite_loss_stops_the_run_and_keeps_the_last_checkpoint(finetune, output_directory, monkeypatch):
    calls, losses = iter(range(99)), CausalTask.compute_losses

    def compute_failing_losses(task, model, *args):
        return losses(task, model, *args) + (torch.nan if model.training and next(calls) == 2 else 0)

    monkeypatch.setattr(CausalTask, "compute_losses", compute_failing_losses)
    with pytest.raises(UserError, match="finite at step 3"):
        finetune(save_steps=1)
    assert sorted(path.name for path in output_directory.iterdir()) == ["checkpoint-1", "checkpoint-2"]


def test_sharded_model_is_evaluated_before_its_first_step(finetune, monkeypatch):
    expected = finetune(muon=False)
    monkeypatch.setattr(TaskTrainer, "is_sharded", True)
    results = finetune(overwrite_output_dir=True)
    assert results["base_eval_loss"] == pytest.approx(expected["base_eval_loss"], abs=1e-5)
    assert results["eval_loss"] == pytest.approx(expected["eval_loss"], abs=1e-4)


def test_trackers_receive_the_losses(finetune, monkeypatch):
    from transformers import TrainerCallback
    from transformers.integrations import integration_utils

    received = []

    class Tracker(TrainerCallback):
        def on_log(self, *_, logs, **__):
            received.extend(logs)

    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "tensorboard", Tracker)
    finetune(report_to="tensorboard", logging_steps=1)
    assert (received.count("loss"), received.count("eval_loss")) == (4, 2)


def test_pushed_adapter_loads_from_the_hub_and_stores_no_secrets(hub, models, finetune, output_directory, capsys):
    hub.publish("someone/llama", models / "llama")
    secret = "hf_given_on_the_command_line"
    hub_flags = {"push_to_hub": True, "hub_model_id": "someone/blocks", "hub_token": secret}
    first = finetune(model_name_or_path="someone/llama", **hub_flags)
    uploaded = hub.repos["someone/blocks"].files
    assert not [name for name in uploaded if "checkpoint" in name or name.endswith((".bin", ".pt"))]
    assert not [name for name, content in uploaded.items() if b"pairs.csv" in content]
    assert not [path for path in output_directory.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
    assert compute_completion_loss("someone/blocks", tiny.make_pair_records()[:3]) == compute_completion_loss(
        output_directory, tiny.make_pair_records()[:3]
    )
    second = finetune(model_name_or_path="someone/blocks", overwrite_output_dir=True, max_steps=1)
    assert second["base_eval_loss"] == pytest.approx(first["eval_loss"], abs=1e-6)


@pytest.mark.parametrize(
    ("model", "overrides"),
    [("llama", {}), ("gpt2", {"prompt_template": "Q: {prompt} A:"}), ("llama", {"chat": True}), ("t5", {})],
)
def test_generate_formats_the_prompt_as_in_training(
    finetune, output_directory, tmp_path, monkeypatch, model, overrides
):
    file = tiny.write_records(tmp_path / "one.csv", [{"prompt": "ab", "completion": "cd"}])
    finetune(model, train_file=file, validation_file=file, max_steps=3, **overrides)
    prompt, _ = RunRecord.load(output_directory).sample
    embedded_ids, generate = [], torch.nn.Embedding.forward
    monkeypatch.setattr(
        torch.nn.Embedding, "forward", lambda self, ids: embedded_ids.append(ids) or generate(self, ids)
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("ab\n"))
    cli.main(["generate", str(output_directory), "--max_new_tokens", "2"])
    assert AutoTokenizer.from_pretrained(output_directory).decode(embedded_ids[0][0]) == prompt


def test_generate_is_reproducible_and_can_disable_the_adapter(finetune, output_directory, capsys):
    finetune(max_steps=12, learning_rate=0.03)
    capsys.readouterr()

    def generate_text(*flags):
        cli.main(["generate", str(output_directory), "--prompt", "red cat?", "--max_new_tokens", "12", *flags])
        return capsys.readouterr().out

    assert generate_text("--seed", "1") == generate_text("--seed", "1") != generate_text("--seed", "2")
    assert generate_text("--temperature", "0") != generate_text("--temperature", "0", "--base")
    with pytest.raises(SystemExit):
        generate_text("--prompt", "long " * 99)
    assert "limit is 256" in capsys.readouterr().err
