"""Running a task over examples in batches, and mapping records to predictions."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from peft import PeftModel

from kuramoto_hf.data.records import PreprocessingStats, Record
from kuramoto_hf.data.source import Source
from kuramoto_hf.inference.loader import SavedAdapter
from kuramoto_hf.modeling.schedule import settle_steps
from kuramoto_hf.preprocessing.reading import RecordReader
from kuramoto_hf.tasks.base import Prediction, Task
from linsys_hf._shared.errors import UserError

DEFAULT_BATCH_SIZE = 32
# A batch has at most max(MIN_TOKEN_BUDGET, batch_size * TOKENS_PER_EXAMPLE) padded tokens, or one example.
MIN_TOKEN_BUDGET, TOKENS_PER_EXAMPLE = 8192, 256
MAX_PADDING = 1024
# The records that are sorted by length together: enough for little padding, and few enough for constant memory.
BUFFER_BATCHES, BUFFER_TOKENS = 64, 500_000


class ExampleOutput(NamedTuple):
    loss: float
    """Summed over the example's targets."""
    target_count: int
    output: np.ndarray


class _BufferedRecord(NamedTuple):
    input_record: Record
    record: Record | None
    examples: list[Record]
    is_truncated: bool


def iter_token_batches(examples: Iterable[Record], batch_size: int) -> Iterator[list[Record]]:
    """Batch `examples`, which are sorted from longest to shortest, within `batch_size` and the token budget."""
    token_budget = max(MIN_TOKEN_BUDGET, batch_size * TOKENS_PER_EXAMPLE)
    batch: list[Record] = []
    for example in examples:
        width = batch[0]["length"] if batch else 0
        if (
            len(batch) == batch_size
            or (len(batch) + 1) * width > token_budget
            or width - example["length"] > MAX_PADDING
        ):
            yield batch
            batch = []
        batch.append(example)
    if batch:
        yield batch


def run_examples(task: Task, model: PeftModel, examples: Iterable[Record], batch_size: int) -> Iterator[ExampleOutput]:
    """Yield an output for each of `examples`, which are sorted from longest to shortest."""
    for batch in iter_token_batches(examples, batch_size):
        inputs = send_to_device(task.collate(batch), model.device)
        with torch.no_grad():
            losses, outputs = task.predict(model, inputs)
        yield from map(ExampleOutput, losses.tolist(), task.count_targets(inputs).tolist(), outputs.cpu().numpy())


def predict_records(
    task: Task,
    model: PeftModel,
    records: Iterable[tuple[Record, Record | None]],
    batch_size: int,
    stats: PreprocessingStats,
) -> Iterator[tuple[Record, Record | None, Prediction]]:
    """Yield each pair of a `RecordReader` in order, with its prediction. An unusable record's has the value None."""
    buffer: list[_BufferedRecord] = []
    example_count = token_count = 0
    for input_record, record in records:
        stats.counts["rows"] += 1
        truncated_before = stats.counts["truncated"]
        examples = list(task.encode([record | {"index": len(buffer)}], stats)) if record else []
        buffer.append(_BufferedRecord(input_record, record, examples, stats.counts["truncated"] > truncated_before))
        example_count += len(examples) or 1
        # The input cells count too, since unused columns and images also take memory.
        token_count += sum(example["length"] for example in examples) + len(str(input_record)) // 50
        if example_count >= BUFFER_BATCHES * batch_size or token_count >= BUFFER_TOKENS:
            yield from _predict_buffer(task, model, buffer, batch_size, stats)
            buffer, example_count, token_count = [], 0, 0
    yield from _predict_buffer(task, model, buffer, batch_size, stats)


def _predict_buffer(
    task: Task, model: PeftModel, buffer: list[_BufferedRecord], batch_size: int, stats: PreprocessingStats
) -> Iterator[tuple[Record, Record | None, Prediction]]:
    by_length = sorted((example for entry in buffer for example in entry.examples), key=lambda each: -each["length"])
    results = run_examples(task, model, by_length, batch_size)
    outputs = {id(example): result.output for example, result in zip(by_length, results, strict=True)}
    for input_record, record, examples, is_truncated in buffer:
        prediction = task.decode(examples, [outputs[id(each)] for each in examples]) if examples else Prediction(None)
        if record and prediction.truncated:
            event = "generation reached the token limit before an end token; raise --max_new_tokens"
            stats.add_note(event, record["location"], "generation_truncated")
        prediction.truncated |= is_truncated
        yield input_record, record, prediction


def predict_sources(
    adapter: SavedAdapter, sources: list[Source], stats: PreprocessingStats
) -> Iterator[tuple[Record, Prediction]]:
    """Yield each record of `sources`, unchanged and in order, with the adapter's prediction."""
    task = adapter.create_task(sources[0], labelled=False)
    if "max_new_tokens" in adapter.flags and task.has_head:
        raise UserError(f"--max_new_tokens is not supported with {task.name}, which generates no text.")
    readers = [RecordReader(task, adapter.data_arguments, source, stats) for source in sources]
    model, batch_size = adapter.load_model(task), adapter.flags.get("batch_size", DEFAULT_BATCH_SIZE)
    steps = adapter.flags.get("settle_steps")
    with adapter.compute.autocast(), nullcontext() if steps is None else settle_steps(model, steps):
        for input_record, _, prediction in predict_records(task, model, chain(*readers), batch_size, stats):
            yield input_record, prediction
