import json
import math
import os
import shutil

import numpy as np
import pytest
import sympy
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load_file

from linsys_hf import LoopedTransformer, evaluate, task
from linsys_hf._shared.checkpoints import find_checkpoint
from linsys_hf._shared.errors import UserError
from linsys_hf.modeling.compilation import should_compile
from linsys_hf.training.batches import BatchDataset, compute_cramer_hints, sample_loop_count
from linsys_hf.training.recipe import Recipe, parse_arguments
from linsys_hf.training.run import build_model, train
from linsys_hf.training.trainer import LinsysTrainer
from tests.linsys.support import DATA, ROOT, run_on_two_processes

TINY = (
    "--num_unknowns 3 --hidden_size 8 --intermediate_size 8 --num_attention_heads 2 --num_loops 3 --mean_loops 3 "
    "--grad_loops 2 --batch_size 7 --max_steps 6 --save_steps 2 --eval_steps 2 --warmup_steps 1 --eval_systems 32 "
    "--learning_rate 0.01 --cooldown_share 0.5 --bf16 false --disable_tqdm true"
)
# Rounding decides the sign of a gradient that should be zero, such as the keys' bias, and Adam would magnify it.
COMPARABLE = "--adam_epsilon 1e-3"


def run_training(directory, flags="", device="--use_cpu"):
    train(*parse_arguments([*f"{TINY} {device} {flags}".split(), "--output_dir", str(directory)]))
    return load_file(directory / "model.safetensors")


def test_default_preset_is_the_published_recipe(tmp_path, monkeypatch):
    monkeypatch.setattr("linsys_hf.training.recipe.has_fast_bfloat16", lambda on_cpu: True)
    recipe, args = parse_arguments(["--output_dir", str(tmp_path), "--use_cpu"])
    assert (args.max_steps, recipe.batch_size, args.bf16, args.max_grad_norm) == (300_000, 1024, True, 0)
    assert (args.save_steps, recipe.eval_systems, recipe.num_loops, recipe.grad_loops) == (2000, 2048, 16, 8)
    args.bf16, args.mixed_precision = False, "no"  # accelerate would remember it for the rest of this process.
    model = build_model(recipe)
    assert model.num_parameters() == 404_736
    trainer = LinsysTrainer(model, recipe, args)
    trainer.create_optimizer_and_scheduler(args.max_steps)
    assert type(trainer.optimizer) is torch.optim.AdamW
    for group in trainer.optimizer.param_groups:
        assert (group["initial_lr"], group["betas"]) == (2e-4, (0.9, 0.99))
        assert {weight.ndim == 2 for weight in group["params"]} == {group["weight_decay"] == 1e-3}
    factors = [trainer.lr_scheduler.lr_lambdas[0](step) for step in (1000, 2000, 285_000, 288_750, 300_000)]
    assert factors == pytest.approx([0.5, 1, 1, 0.5, 0])
    batch = trainer.train_dataset[0]
    assert batch["input_ids"].shape == (1024, 97)
    assert torch.equal(batch["labels"] != -100, batch["input_ids"] == 6)


def test_loop_counts_are_poisson_with_a_log_normal_rate():
    rng = np.random.default_rng(0)
    counts = np.array([sample_loop_count(rng, 16, 0.3) for _ in range(20_000)])
    assert counts.mean() == pytest.approx(16, abs=0.15)
    assert counts.var() == pytest.approx(16 + 16**2 * math.expm1(0.09), rel=0.05)
    assert min(sample_loop_count(rng, 1, 0.3) for _ in range(50)) == 1


def test_curriculum_changes_the_distribution_and_excludes_the_test_split():
    def sample_statistics(step, **options):
        batches = BatchDataset(Recipe(num_unknowns=3, batch_size=4000, **options), seed=0, steps=9)
        A, b, x = batches.sample_systems(np.random.default_rng(0), step)
        assert len(A) == 4000
        assert np.array_equal(task.solve(A, b), x)
        assert not task.is_held_out(A, b).any()
        hard = task.needs_elimination(A).mean()
        return np.mean(A[A > 0] == 2), hard / (1 - hard)

    assert sample_statistics(0, curriculum_steps=8)[0] < 0.25
    assert sample_statistics(8, curriculum_steps=8)[0] == pytest.approx(0.5, abs=0.02)
    assert sample_statistics(0, elimination_weight=3)[1] / sample_statistics(0)[1] == pytest.approx(3, rel=0.15)


def test_hints_are_the_terms_of_cramers_rule():
    A, _, x = task.sample_batch(np.random.default_rng(0), 8, n=3, p=5)
    for matrix, answer, hints in zip(map(sympy.Matrix, A), x, compute_cramer_hints(A, x, 5), strict=True):
        rows = hints[:18].reshape(3, 6)
        assert rows[:, :3].tolist() == (matrix.cofactor_matrix() % 5).tolist()
        assert [*rows[:, 5], hints[18]] == [value * matrix.det() % 5 for value in (*answer, 1)]


def test_training_reduces_the_loss(tmp_path):
    flags = "--preset small --num_unknowns 2 --modulus 3 --hidden_size 32 --intermediate_size 32 --batch_size 32"
    run_training(
        tmp_path, f"{flags} --max_steps 200 --save_steps 999 --eval_steps 999 --hint_weight 0 --logging_steps 20"
    )
    history = json.loads((tmp_path / "checkpoint-200" / "trainer_state.json").read_text())["log_history"]
    assert [entry["loss"] for entry in history if "loss" in entry][-1] < 0.8 * math.log(3)  # ln 3 is guessing a digit


@pytest.mark.parametrize("preset", ["published", "small"])
def test_resumed_run_matches_an_uninterrupted_one_after_a_kill_during_a_save(tmp_path, preset):
    uninterrupted = run_training(tmp_path / "a", f"--preset {preset}")
    for step in (2, 4):
        shutil.copytree(tmp_path / "a" / f"checkpoint-{step}", tmp_path / "b" / f"checkpoint-{step}")
    (tmp_path / "b" / "checkpoint-4" / "trainer_state.json").write_text('{"global_st')
    resumed = run_training(tmp_path / "b", f"--preset {preset} --resume_from_checkpoint true")
    torch.testing.assert_close(resumed, uninterrupted, atol=0, rtol=0)
    assert not (tmp_path / "b" / "checkpoint-0").exists()
    assert read_metrics(tmp_path / "b")["train_loss"] == pytest.approx(read_metrics(tmp_path / "a")["train_loss"])


def read_metrics(directory):
    return json.loads((directory / "all_results.json").read_text())


def test_resuming_a_finished_run_keeps_its_metrics_and_an_edited_card(tmp_path):
    run_training(tmp_path, "--logging_steps 1")
    history = json.loads((tmp_path / "checkpoint-6" / "trainer_state.json").read_text())["log_history"]
    (tmp_path / "README.md").write_text("User text")
    run_training(tmp_path, "--resume_from_checkpoint true")
    metrics = read_metrics(tmp_path)
    assert metrics["train_loss"] == pytest.approx(np.mean([entry["loss"] for entry in history if "loss" in entry]))
    assert (metrics["steps"], metrics["train_steps_per_second"]) == (6, 0)
    assert "User text" in (tmp_path / "README.md").read_text()


def test_resume_rejects_a_corrupt_file_and_another_evaluation_set(tmp_path):
    directory = shutil.copytree(DATA / "run_v1", tmp_path / "run")
    with pytest.raises(UserError, match="--eval_systems 32"):
        run_training(directory, "--resume_from_checkpoint true --eval_systems 8")
    (directory / "checkpoint-2" / "optimizer.pt").write_bytes(b"PK")
    with pytest.raises(UserError, match=r"optimizer\.pt is corrupt"):
        run_training(directory, "--resume_from_checkpoint true")


def test_run_restarts_after_a_full_disk_in_its_first_save(tmp_path, monkeypatch):
    def fail_to_write(module):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("linsys_hf.modeling.pretrained.bundle_modules", fail_to_write)
        with pytest.raises(OSError, match="No space"):
            run_training(tmp_path, "--resume_from_checkpoint true")
    run_training(tmp_path, "--resume_from_checkpoint true")
    assert read_metrics(tmp_path)["steps"] == 6


def test_bf16_training_evaluates_and_returns_float32(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))  # accelerate remembers the precision there, and in its state.
    dtypes = set()

    def record_dtype(module, inputs, output):
        if isinstance(module, torch.nn.GELU):
            dtypes.add((module.training, output.dtype))

    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        with torch.nn.modules.module.register_module_forward_hook(record_dtype):
            model = train(*parse_arguments([*f"{TINY} --use_cpu --bf16 true".split(), "--output_dir", str(tmp_path)]))
            evaluate(model, 4, 2)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert dtypes == {(True, torch.bfloat16), (False, torch.float32)}


def test_compilation_without_a_compiler_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UserError, match="requires a compiler"):
        run_training(tmp_path, "--torch_compile")


def test_every_checkpoint_loads_and_the_best_reproduces_its_accuracy(tmp_path):
    run_training(tmp_path, "--hub_token hf_do_not_store")
    models = [LoopedTransformer.from_pretrained(tmp_path, checkpoint=f"checkpoint-{step}") for step in (0, 2, 4, 6)]
    assert len({model.wte.weight.sum().item() for model in models}) == 4
    state = json.loads((tmp_path / "checkpoint-6" / "trainer_state.json").read_text())
    best = LoopedTransformer.from_pretrained(state["best_model_checkpoint"])
    assert evaluate(best, 32, 3).accuracy == [state["best_metric"]]
    assert not [path for path in tmp_path.rglob("*.*") if b"hf_do_not_store" in path.read_bytes()]


def test_micro_batches_and_processes_do_not_change_the_update(tmp_path):
    single_batch = run_training(tmp_path / "single_batch", COMPARABLE)
    torch.testing.assert_close(run_training(tmp_path / "passes", f"{COMPARABLE} --micro_batch_size 3"), single_batch)
    flags = f"{TINY} {COMPARABLE} --use_cpu --micro_batch_size 3".split()
    run_on_two_processes(ROOT / "scripts" / "train_linsys.py", *flags, "--output_dir", tmp_path / "two")
    assert json.loads((tmp_path / "two" / "all_results.json").read_text())["world_size"] == 2
    torch.testing.assert_close(load_file(tmp_path / "two" / "model.safetensors"), single_batch)


@pytest.mark.slow
def test_compiled_training_matches_eager_weights(tmp_path):
    compiled = run_training(tmp_path / "compiled", f"{COMPARABLE} --torch_compile")
    torch.testing.assert_close(compiled, run_training(tmp_path / "eager", COMPARABLE), atol=1e-4, rtol=0)


def test_checkpoint_of_format_1_resumes_and_a_newer_one_is_rejected(tmp_path):
    directory = shutil.copytree(DATA / "run_v1", tmp_path / "run")
    record = directory / "checkpoint-2" / "linsys_run.json"
    original = record.read_text()
    record.write_text(json.dumps(json.loads(original) | {"format_version": 2}))
    with pytest.raises(UserError, match="format 2"):
        run_training(directory, "--resume_from_checkpoint true")
    record.write_text(original)
    with pytest.raises(UserError, match=r"--seed 42 \(now 1\)"):
        run_training(directory, "--resume_from_checkpoint true --seed 1")
    resumed, saved = (
        run_training(directory, "--resume_from_checkpoint true"),
        load_file(DATA / "run_v1_resumed.safetensors"),
    )
    for weights in (resumed, saved):  # The keys' bias has no gradient but rounding, which Adam magnifies.
        del weights["block.attn.c_attn.bias"]
    torch.testing.assert_close(resumed, saved, atol=1e-4, rtol=0)


def test_per_device_flags_set_the_batch_size(tmp_path):
    flags = ["--per_device_train_batch_size", "4", "--gradient_accumulation_steps", "3", "--bf16", "false", "--use_cpu"]
    assert parse_arguments([*flags, "--output_dir", str(tmp_path)])[0].batch_size == 12


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output_dir taken", "not empty"),
        ("--output_dir taken --resume_from_checkpoint true", "no checkpoint to resume"),
        ("--output_dir new --resume_from_checkpoint taken", "no checkpoint to resume"),
        ("--output_dir new --do_train false", "always trains"),
        ("", "--output_dir"),
        ("--output_dir new --num_train_epochs 2", "--max_steps"),
        ("--output_dir new --per_device_train_batch_size 2", "contradicts"),
        ("--output_dir new --batch_size 0", "at least 1"),
        ("--output_dir new --modulus 4", "prime"),
        ("--output_dir new --seed -1", "--seed"),
        ("--output_dir new --learning_rate -1", "negative"),
        ("--output_dir new --adam_beta2 1", "less than 1"),
        ("--output_dir new --eval_steps 4 --load_best_model_at_end", "Invalid training arguments"),
        ("--output_dir new --learning_rate inf --warmup_steps 0 --max_steps 1 --eval_strategy no", "lower --learning"),
        ("--output_dir new --learning_rate 1e30 --logging_steps 1 --eval_steps 99 --save_steps 99", "lower --learning"),
    ],
)
def test_user_error_prints_one_line_and_changes_no_file(linsys, tmp_path, flags, message):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "config.json").write_text("user")
    status, _, errors = linsys("train", *f"{TINY} --use_cpu {flags}".split())
    assert status == 1
    assert message in errors.splitlines()[-1]
    assert (tmp_path / "taken" / "config.json").read_text() == "user"
    assert [path.name for path in tmp_path.rglob("*")] == ["taken", "config.json"]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_failed_or_conflicting_resume_changes_no_file(tmp_path, monkeypatch):
    run_training(tmp_path)
    before = read_files(tmp_path)
    with pytest.raises(UserError, match=r"later checkpoints.*--max_steps 6 \(now 4\)"):
        run_training(tmp_path, f"--resume_from_checkpoint {tmp_path / 'checkpoint-2'} --max_steps 4")
    monkeypatch.setattr(LinsysTrainer, "training_step", lambda *args: torch.tensor(math.nan))
    with pytest.raises(UserError, match="loss is nan"):
        run_training(tmp_path, "--resume_from_checkpoint true --max_steps 8")
    assert read_files(tmp_path) == before


def test_interrupted_overwrite_of_a_checkpoint_is_not_resumed_from(tmp_path, monkeypatch):
    run_training(tmp_path, "--max_steps 4")
    monkeypatch.setattr(LinsysTrainer, "_save_optimizer_and_scheduler", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_training(tmp_path, f"--max_steps 4 --resume_from_checkpoint {tmp_path / 'checkpoint-2'}")
    assert find_checkpoint("last", tmp_path, "linsys_run.json").name == "checkpoint-2"


def test_field_missing_from_an_old_record_counts_as_its_default_and_an_unknown_field_raises(tmp_path):
    directory = shutil.copytree(DATA / "run_v1", tmp_path / "run")
    with pytest.raises(UserError, match=r"--convergence_weight 0\.0 \(now 1"):
        run_training(directory, "--resume_from_checkpoint true --convergence_weight 1")
    record = directory / "checkpoint-2" / "linsys_run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"dropout": None}))
    with pytest.raises(UserError, match="unknown fields: dropout"):
        run_training(directory, "--resume_from_checkpoint true")


@pytest.mark.parametrize(("flags", "expected"), [("", True), ("--max_steps 9", False), ("--torch_compile no", False)])
def test_only_long_gpu_runs_are_compiled_by_default(tmp_path, monkeypatch, flags, expected):
    argv = [*f"--use_cpu --bf16 false {flags}".split(), "--output_dir", str(tmp_path)]
    assert not parse_arguments(argv)[1].torch_compile
    monkeypatch.setattr("linsys_hf.modeling.compilation.has_compiler", lambda device: True)
    cuda = torch.device("cuda")
    monkeypatch.setattr("linsys_hf.training.recipe.should_compile", lambda _, *sizes: should_compile(cuda, *sizes))
    assert parse_arguments(argv)[1].torch_compile == expected


def test_gradients_of_the_cuda_graph_path_match_backward(tmp_path, monkeypatch):
    flags = f"{COMPARABLE} --preset small --curriculum_steps 2 --micro_batch_size 3"
    expected = run_training(tmp_path / "backward", flags)
    monkeypatch.setattr(LinsysTrainer, "_can_use_cuda_graph", lambda *args: True)
    torch.testing.assert_close(run_training(tmp_path / "flat", flags), expected)
