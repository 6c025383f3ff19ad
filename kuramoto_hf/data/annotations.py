"""Converters from the exports of labelling tools to the columns that tasks read."""

import re
from typing import Any

from kuramoto_hf.data.records import ANNOTATED_COLUMNS, DROP_REASON, Record

PRODIGY_ANSWERS = "accept", "reject", "ignore"
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)[ \t]*")


class Choices(list[Any]):
    """Classes that a tool exports as a list, whether or not it allowed more than one per record."""


def _convert_prodigy(record: Record) -> Record:
    """The `answer` column is kept: the record reader drops rejected records unless it is the target."""
    converted = dict(record)
    if isinstance(tokens := record.get("tokens"), list) and all(isinstance(token, dict) for token in tokens):
        del converted["tokens"]  # Spans have character offsets, and new text has no such tokens.
    if isinstance(record.get("accept"), list):
        converted.pop("options", None)
        return converted | {"accept": Choices(record["accept"]), ANNOTATED_COLUMNS: ["accept"]}
    if record.get("_view_id") == "ner":
        converted[DROP_REASON] = "it is a binary annotation of one span, so the other entities are unknown"
    if "label" in record or "answer" not in record:
        return converted
    return converted | {ANNOTATED_COLUMNS: ["spans"] if "spans" in record else []}


def _parse_label_studio_results(results: list[Record]) -> Record:
    """Return one column for each control of the labelling interface, named by its `from_name`."""
    columns: Record = {}
    for result in results:
        if "from_name" not in result:  # A relation between two spans.
            continue
        name, value = result["from_name"], result.get("value") or {}
        content = value.get(result.get("type"), value.get("text"))
        if "start" in value:
            span = {key: value[key] for key in ("start", "end", "text") if key in value} | {"labels": content}
            columns[name] = sorted([*columns.get(name, []), span], key=str)
        elif result.get("type") == "choices":
            columns[name] = Choices(sorted(content or ()))
        elif result.get("type") == "taxonomy":
            columns[name] = Choices(sorted("/".join(path) for path in content or ()))
        elif result.get("type") == "textarea" and isinstance(content, list):
            columns[name] = "\n".join(content)
        else:
            columns[name] = value if isinstance(content, list | None) else content
    return columns


def _convert_label_studio(record: Record) -> Record:
    annotations = [item for item in record["annotations"] if not item.get("was_cancelled")]
    annotations = [item for item in annotations if item.get("ground_truth")] or annotations
    if not annotations:
        return record["data"] | {DROP_REASON: "it has no annotation"}
    first, *others = (_parse_label_studio_results(item["result"]) for item in annotations)
    converted = record["data"] | first | {ANNOTATED_COLUMNS: list(first)}
    if any(other != first for other in others):
        converted[DROP_REASON] = "its annotations disagree and none is marked as ground truth"
    return converted


def _is_label_studio(record: Record) -> bool:
    annotations = record.get("annotations")
    return (
        isinstance(record.get("data"), dict)
        and isinstance(annotations, list)
        and all(isinstance(item, dict) and isinstance(item.get("result"), list) for item in annotations)
        and all(isinstance(result, dict) for item in annotations for result in item["result"])
    )


def convert_annotations(record: Record) -> Record:
    """Convert a record of Label Studio, Prodigy or doccano. Return any other record unchanged."""
    if _is_label_studio(record):
        return _convert_label_studio(record)
    if "_input_hash" in record or record.get("answer") in PRODIGY_ANSWERS:
        return _convert_prodigy(record)
    if "Comments" in record and isinstance(record.get("label"), list):  # doccano
        return record | {"label": Choices(record["label"])}
    return record


def convert_fasttext(record: Record) -> Record:
    """Split the line in `record["text"]` into its `__label__NAME` words and the remaining text."""
    labels = FASTTEXT_LABEL.findall(record["text"])
    return {"text": FASTTEXT_LABEL.sub("", record["text"]).strip(), "label": Choices(labels) if labels else None}
