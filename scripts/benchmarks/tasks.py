"""`finetune`, `evaluate` and `predict` for every task, on a small and a large file.

The models are tiny, so the times are the overhead of the model's calls, and of reading, batching and scoring.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from timing import Row, measure_call, round_significant

from kuramoto_hf import cli

sys.path.append(str(Path(__file__).parents[2]))
from tests.kuramoto import tiny

RECORD_COUNTS, BATCH_SIZE = (200, 2000), 32
PAIRS = tiny.make_pair_records()
TASKS = {
    "text": ("gpt2", [{"text": 8 * record["completion"]} for record in PAIRS]),
    "pairs": ("llama", PAIRS),
    "chats": ("llama", [{"system": "Be brief."} | record for record in PAIRS]),
    "seq2seq": ("t5", PAIRS),
    "classes": ("bert", tiny.make_classification_records()),
    "multiple labels": ("bert", tiny.make_multi_label_records()),
    "scores": ("bert", tiny.make_regression_records()),
    "tags": ("bert", tiny.make_tagging_records()),
    "questions": ("bert", tiny.make_question_records()),
}


def run_command(*argv: object) -> None:
    with open(os.devnull, "w") as null, redirect_stdout(null):
        cli.main([str(argument) for argument in argv])


def list_commands(name: str, record_count: int, root: Path) -> dict[str, list[object]]:
    model, records = TASKS[name]
    file = tiny.write_records(root / "records.jsonl", list(islice(cycle(records), record_count)))
    validation, adapter = tiny.write_records(root / "validation.jsonl", records), root / f"{name}-{record_count}"
    training = ["--train_file", file, "--validation_file", validation, "--output_dir", adapter, "--num_train_epochs", 1]
    training += ["--per_device_train_batch_size", BATCH_SIZE, "--metric_for_best_model", "loss"]
    limit = [] if model == "bert" else ["--max_new_tokens", 8]
    commands: dict[str, list[object]] = {
        "finetune": ["--model_name_or_path", root / model, *training],
        "evaluate": [adapter, "--test_file", file, *(limit if name == "seq2seq" else ())],
        "predict": [adapter, "--input_file", file, "--output_file", f"{adapter}.jsonl", *limit],
    }
    return {command: flags for command, flags in commands.items() if (name, command) != ("text", "predict")}


def generate_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        tiny.save_models(root := Path(directory))
        for name in TASKS:
            for record_count in RECORD_COUNTS:
                for command, flags in list_commands(name, record_count, root).items():
                    call = partial(run_command, command, *flags)
                    row = measure_call(f"{name}, {command}, {record_count:,} records", call, rounds=1)
                    yield row | {"records_per_second": round_significant(record_count / row["seconds"])}
