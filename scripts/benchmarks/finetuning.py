"""Training speed of `kuramoto finetune`, against LoRA under TRL's SFTTrainer and LoRA in the command's own loop.

All train for one epoch on the same prompts and completions, which are cut from Python's reference manual.
"""

import copy
import importlib.util
import json
import os
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import timing
import torch
from models import MODEL_SIZES, add_lora, build_random_model, compile_each_layer
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast, Trainer, TrainerCallback

from kuramoto_hf.runtime.frozen import disable_dropout
from kuramoto_hf.training.arguments import build_arguments
from kuramoto_hf.training.job import Job, open_job

IS_GPU = timing.DEVICE == "cuda"
STEP_COUNT, ROUND_COUNT, BATCH_SIZE = (12, 2, 64) if IS_GPU else (12, 2, 4)
# SFTTrainer's two ways to skip padding.
BATCHING_OPTIONS: tuple[dict[str, Any], ...] = {"train_sampling_strategy": "group_by_length"}, {"padding_free": True}


class _StepTimer(TrainerCallback):
    def on_train_begin(self, *_: object, **__: object) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        timing.synchronize_device()
        self.seconds = time.perf_counter() - self.start


def time_training(trainer: Trainer) -> float:
    """Return the duration of the steps alone. In so short a run, Trainer's setup would distort the ratio."""
    trainer.add_callback(timer := _StepTimer())
    trainer.train()
    trainer.remove_callback(timer)
    return timer.seconds


@contextmanager
def open_quiet_job(flags: dict[str, object]) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as directory, open(os.devnull, "w") as null, redirect_stdout(null):
        quiet = {"output_dir": directory, "save_strategy": "no", "eval_strategy": "no", "disable_tqdm": True}
        with open_job(build_arguments(quiet | flags)) as job:
            yield job


def create_sft_trainer(job: Job, compiled_layers: bool = False, **options: Any) -> Trainer:
    """Return LoRA on the job's examples, with its precision and schedule, and without dropout or checkpointing."""
    from trl import SFTConfig, SFTTrainer

    names = "output_dir", "per_device_train_batch_size", "max_steps", "bf16", "use_cpu", "warmup_steps", "adam_beta1"
    flags = {name: getattr(job.arguments.training, name) for name in names}
    flags |= {"activation_checkpointing": False, "save_strategy": "no", "disable_tqdm": True, "max_length": None}
    model = add_lora(job.load_base())
    disable_dropout(model)
    if compiled_layers:
        compile_each_layer(model, dynamic=True)
    examples = job.splits.train.select_columns(["input_ids", "labels"])
    return SFTTrainer(model, SFTConfig(**flags | options), train_dataset=examples, processing_class=job.task.processor)


def _write_model_and_data(size: str, directory: Path) -> dict[str, object]:
    paragraphs = sorted({part for topic in topics.values() for part in topic.split("\n\n") if 100 < len(part) < 700})
    records = [{"prompt": text[:60], "completion": text[60:]} for text in paragraphs]
    random.Random(0).shuffle(records)
    splits = {"train": records[8 : 8 + STEP_COUNT * BATCH_SIZE], "validation": records[:8]}
    for name, split in splits.items():
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in split))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(paragraphs, special_tokens=["<pad>", "<s>", "</s>"], show_progress=False)
    tokenizer.save(path := str(directory / "tokenizer.json"))
    PreTrainedTokenizerFast(tokenizer_file=path, eos_token="</s>", pad_token="<pad>").save_pretrained(directory)
    build_random_model(size).save_pretrained(directory)
    files = {f"{name}_file": [str(directory / f"{name}.jsonl")] for name in splits}
    flags = {"model_name_or_path": str(directory), "max_steps": STEP_COUNT, "per_device_train_batch_size": BATCH_SIZE}
    return flags | files


def _create_fastest_sft_trainer(job: Job) -> tuple[str, Trainer]:
    """Choose the batching and then, on a GPU, between eager layers, compiled layers and Liger's kernels."""

    def try_options(options: dict[str, Any]) -> tuple[float, dict[str, Any], Trainer]:
        trainer = create_sft_trainer(job, **options)
        return min(time_training(trainer) for _ in range(2 if IS_GPU else 1)), options, trainer

    trials = [min(map(try_options, BATCHING_OPTIONS), key=lambda trial: trial[0])]
    if IS_GPU:
        names = ["compiled_layers", *(["use_liger_kernel"] if importlib.util.find_spec("liger_kernel") else [])]
        trials += [try_options(trials[0][1] | {name: True}) for name in names]
    _, options, trainer = min(trials, key=lambda trial: trial[0])
    return f"LoRA under SFTTrainer with {options}", trainer


def _measure_total_memory(trainer: Trainer) -> int:
    return trainer.model.get_memory_footprint() + timing.measure_peak_memory(trainer.train)


def _measure_model(size: str) -> list[timing.Row]:
    rows = []
    with (
        tempfile.TemporaryDirectory() as directory,
        open_quiet_job(_write_model_and_data(size, Path(directory))) as job,
    ):

        def create_trainer(model: Any, compile_layers: Any) -> Trainer:
            separate = copy.copy(job)
            separate.task = copy.copy(job.task)  # A task keeps the head of the last model that it prepared.
            job.arguments.run.compile_layers = compile_layers
            return separate.create_trainer(model)

        modes = {"eager": "no", "--compile_layers": "yes"} if IS_GPU else {"eager": "no"}
        trainers = {label: create_trainer(job.load_model(), mode) for label, mode in modes.items()}
        baselines = {"LoRA in the command's loop": create_trainer(add_lora(job.load_base()), "no")}
        for trainer in (trainers | baselines).values() if IS_GPU else ():
            trainer.train()  # Compiles the kernels.
        if importlib.util.find_spec("trl"):
            baselines.update([_create_fastest_sft_trainer(job)])
        rounds = [
            {label: time_training(each) for label, each in (trainers | baselines).items()} for _ in range(ROUND_COUNT)
        ]
        memory = {label: _measure_total_memory(each) for label, each in (trainers | baselines).items() if IS_GPU}
        token_count = sum(job.splits.train["length"])
        for label, trainer in trainers.items():
            notes: Any = {
                "flops": 4 * trainer.model.num_parameters() * token_count,
                "bf16": job.arguments.training.bf16,
            }
            for baseline in baselines:
                if IS_GPU:
                    notes["peak_memory_ratio"] = timing.round_significant(memory[label] / memory[baseline])
                name = f"{size}, {token_count:,} tokens, {label}, against {baseline}"
                rows.append(
                    timing.build_ratio_row(name, [(times[label], times[baseline]) for times in rounds], **notes)
                )
    return rows


def generate_rows() -> Iterator[timing.Row]:
    for package, baseline in ("trl", "SFTTrainer"), ("liger_kernel", "Liger"):
        if (IS_GPU or package == "trl") and not importlib.util.find_spec(package):
            yield {"name": f"LoRA with {baseline}", "skipped": f"{package} is not installed"}
    for size in MODEL_SIZES:
        torch.compiler.reset()
        yield from _measure_model(size)
