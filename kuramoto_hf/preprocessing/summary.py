"""The console summary of preprocessed data."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import datasets
import numpy as np

from kuramoto_hf.data.records import PreprocessingStats
from kuramoto_hf.data.source import Source
from kuramoto_hf.preprocessing.pipeline import DatasetSplits
from kuramoto_hf.tasks.base import Task

MAX_EXAMPLE_CHARACTERS = 900
MAX_LABELS_SHOWN = 100


@contextmanager
def set_progress_bars(enabled: bool) -> Iterator[None]:
    """Hide the progress bars of `datasets` within the context, unless `enabled`."""
    hide = not enabled and not datasets.are_progress_bars_disabled()
    if hide:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            datasets.enable_progress_bars()


def escape_control_characters(text: str) -> str:
    """Escape control characters other than tabs and newlines, so that the terminal does not interpret them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def format_excerpt(text: str, max_length: int = MAX_EXAMPLE_CHARACTERS) -> str:
    text = text if text.strip() else "(only whitespace)"
    if len(text) > max_length:
        text = f"{text[: max_length // 2]} [...] {text[-max_length // 2 :]}"
    return "\n".join(f"    {line}" for line in escape_control_characters(text).split("\n"))


def format_notes(stats: PreprocessingStats, prefix: str = "") -> list[str]:
    """Return a line for each event in `stats`, with its record count and its first locations."""
    lines = []
    for event, count in stats.events.items():
        first, *others = stats.locations[event]
        source_name = first.rpartition(", ")[0]
        locations = [first, *(location.removeprefix(f"{source_name}, ") for location in others)]
        locations += ["..."] * (count > len(locations))
        lines.append(f"Note: {count:,} {prefix}record(s): {event} ({'; '.join(locations)}).")
    return [escape_control_characters(line) for line in lines]


def format_source_notes(sources: list[Source]) -> list[str]:
    notes = (f"Note: {source.name}: {note}." for source in sources for note in source.notes)
    return list(dict.fromkeys(map(escape_control_characters, notes)))


def _format_counts(title: str, example_count: int, counts: Counter[str], max_length: int) -> str:
    line = f"{title}: {example_count:,} examples from {counts['rows']:,} records"
    if max_length:
        line += f"; {counts['truncated']:,} truncated to {max_length:,} tokens"
        line += f"; {counts['dropped_without_target']:,} dropped without a target token"
    return f"{line}; {counts['dropped_empty']:,} dropped for a missing value"


def _format_labels(task: Task, max_count: int | None) -> list[str]:
    if not (counts := task.label_counts):
        return [f"Labels: {task.label_summary}"] if task.label_summary else []
    is_abridged = max_count and len(counts) > max_count
    items = [f"{name!r} {count:,}" for name, count in (counts.most_common() if is_abridged else counts.items())]
    if max_count and is_abridged:
        items[max_count // 2 : -max_count // 2] = ["..."]
    return [f"Labels ({len(counts):,}), with their counts: {', '.join(items)}"]


def _format_lengths(title: str, examples: datasets.Dataset) -> str:
    lengths = examples.data["length"].to_numpy()
    minimum, median, percentile, maximum = np.percentile(lengths, [0, 50, 95, 100], method="nearest")
    distribution = f"shortest {minimum:,}, median {median:,}, 95% within {percentile:,}, longest {maximum:,}"
    return f"{title} tokens: {lengths.sum():,}; {distribution}"


def format_data_summary(task: Task, sources: list[Source], splits: DatasetSplits, *, verbose: bool = False) -> str:
    columns = "; ".join(f"{role} from {' and '.join(map(repr, names))}" for role, names in task.columns.items())
    is_training = "train" in splits.stats
    parts = {"train": ("Training", splits.train)} if is_training else {}
    parts["eval"] = "Validation" if is_training else "Evaluation", splits.validation
    lines = [f"Data: {escape_control_characters(sources[0].name)}", f"Task: {task.name}; {columns}"]
    for name, (title, examples) in parts.items():
        lines.append(_format_counts(title, len(examples), splits.counts[name], task.max_length))
    lines += [_format_lengths(*part) for part in parts.values() if verbose and task.max_length]
    lines += _format_labels(task, None if verbose else MAX_LABELS_SHOWN)
    lines += format_source_notes(sources)
    for name, stats in splits.stats.items():
        lines += format_notes(stats, "validation " if name == "eval" and is_training else "")
    lines += [f"Note: {note}" for note in splits.notes]
    lines += ["An example, with its targets between [[ and ]]:", format_excerpt(task.show(splits.train[0]))]
    if verbose:
        longest = int(np.argmax(splits.train["length"][:]))
        indices = {"Another": len(splits.train) // 2, "The last": len(splits.train) - 1, "The longest": longest}
        for title, index in indices.items():
            if index:
                lines += [f"{title}:", format_excerpt(task.show(splits.train[index]), 5 * MAX_EXAMPLE_CHARACTERS)]
    return "\n".join(lines)
