"""Rendering and writing model cards."""

import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from huggingface_hub import EvalResult, ModelCardData

from kuramoto_hf.storage.config import AdapterConfig, read_config
from kuramoto_hf.storage.files import MODEL_CONFIG_NAME, read_json, write_json
from linsys_hf._shared.cards import CARD_FILENAME, merge_card

_PIPELINE_TAGS = {
    "AutoModel": "feature-extraction",
    "AutoModelForAudioClassification": "audio-classification",
    "AutoModelForCausalLM": "text-generation",
    "AutoModelForImageClassification": "image-classification",
    "AutoModelForImageTextToText": "image-text-to-text",
    "AutoModelForMaskedLM": "fill-mask",
    "AutoModelForQuestionAnswering": "question-answering",
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForSpeechSeq2Seq": "automatic-speech-recognition",
    "AutoModelForTokenClassification": "token-classification",
}
_MAX_LISTED_LABELS = 200


@dataclass
class CardDetails:
    """The part of a card that comes from training. It is stored in config.json, so that an upload can render it."""

    pipeline_tag: str | None = None
    """Defaults to the tag of the base model's Auto class."""
    metrics: dict[str, float] = field(default_factory=dict)
    dataset: str | None = None
    """The dataset's name on the Hub."""
    snippet: str | None = None
    """Python code that uses the adapter. It reads the directory or repo from the variable `REPO`."""


def escape_markdown(value: object) -> str:
    """Return `value` on one line, as literal text in a paragraph, a heading or a table cell."""
    return re.sub(r"[\\`*_{}\[\]()<>#|!&~$:@]", r"\\\g<0>", " ".join(str(value).split()))


def to_code_block(code: str, language: str = "python") -> str:
    """Return a code block whose fence is longer than any run of backticks in `code`."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.strip()}\n{fence}"


def _render_table(heading: str, values: dict[str, object]) -> str:
    rows = [f"| {escape_markdown(k)} | {escape_markdown(value)} |" for k, value in values.items() if value is not None]
    return "\n".join([f"| {heading} | Value |", "| --- | --- |", *rows])


def render_auto_class_snippet(config: AdapterConfig, repo_id: str) -> str:
    auto_class = config.base.auto_classes[0]
    call = f"{auto_class}.from_pretrained({repo_id!r}, trust_remote_code=True)"
    return to_code_block(f"from transformers import {auto_class}\n\nmodel = {call}")


def render_card(
    config: AdapterConfig, details: CardDetails, repo_id: str, tags: list[str] | None, relation: str, usage: list[str]
) -> str:
    default_tags = [_PIPELINE_TAGS[name] for name in config.base.auto_classes if name in _PIPELINE_TAGS]
    task, dataset = details.pipeline_tag or next(iter(default_tags), None), details.dataset or "custom"
    results = [EvalResult(task or "other", dataset, dataset, name, value) for name, value in details.metrics.items()]
    metadata = ModelCardData(
        library_name="transformers",
        base_model=config.hub_name,
        base_model_relation=relation if config.hub_name else None,
        pipeline_tag=task,
        datasets=[details.dataset] if details.dataset else None,
        metrics=list(details.metrics) or None,
        tags=["kuramoto", *(tags or ())],
        model_name=(repo_id.rpartition("/")[2].strip(".") or "Kuramoto blocks") if results else None,
        eval_results=results or None,
    )
    sections = list(usage)
    if details.metrics:
        sections += ["## Results", _render_table("Metric", {k: f"{value:.4g}" for k, value in details.metrics.items()})]
    if (labels := list(config.base.labels.values())) and config.base.auto_classes[0].endswith("Classification"):
        listed = ", ".join(map(escape_markdown, labels[:_MAX_LISTED_LABELS]))
        suffix = f", and {len(labels) - _MAX_LISTED_LABELS:,} more" if len(labels) > _MAX_LISTED_LABELS else ""
        sections += ["## Labels", f"By index: {listed}{suffix}"]
    modules_to_save = ", ".join(config.modules_to_save or ()) or None
    settings = {"layers": ", ".join(config.targets), **config.settings, "modules_to_save": modules_to_save}
    sections += ["## Settings", _render_table("Setting", settings)]
    return f"---\n{metadata.to_yaml()}\n---\n\n" + "\n\n".join(sections) + "\n"


def render_adapter_card(
    config: AdapterConfig, details: CardDetails, repo_id: str = ".", tags: list[str] | None = None
) -> str:
    if config.hub_name:
        commit = f" at commit {escape_markdown(config.revision)}" if config.revision else ""
        base = escape_markdown(config.hub_name) + commit
        arguments = ", trust_remote_code=True" if config.base.config.get("auto_map") else ""
    else:
        base = f"a {escape_markdown(config.base.model_class)} that is not on the Hub. Load it first, as `base`"
        arguments = ", base=base"
    usage = [
        "# Kuramoto blocks",
        f"An adapter of Kuramoto oscillator blocks for {base}. The base model is not stored here.",
        to_code_block(f"from kuramoto_hf import load_kuramoto\n\nmodel = load_kuramoto({repo_id!r}{arguments})"),
    ]
    if config.hub_name and not config.other_adapters:
        usage += ["With transformers alone:", render_auto_class_snippet(config, repo_id)]
    if details.snippet and config.base_model_name_or_path:
        usage += ["## Usage", to_code_block(f"REPO = {repo_id!r}\n\n{details.snippet}")]
    return render_card(config, details, repo_id, tags, "adapter", usage)


def write_card(directory: Path, card: str, previous_directory: Path) -> None:
    """Write `card` into `directory`, whose files will replace those in `previous_directory`. Edited text is kept."""
    previous_path = previous_directory / CARD_FILENAME
    with suppress(UnicodeDecodeError):  # Such a file was not generated here, and stays unchanged.
        previous_card = previous_path.read_text("utf-8") if previous_path.is_file() else None
        (directory / CARD_FILENAME).write_text(merge_card(card, previous_card), "utf-8")


def add_card(directory: Path, details: CardDetails, replaces: Path | None = None) -> None:
    """Add `details` to the card of the adapter in `directory`, whose files will replace those in `replaces`."""
    write_json(directory / MODEL_CONFIG_NAME, read_json(directory / MODEL_CONFIG_NAME) | {"card": asdict(details)})
    if replaces is not None and replaces != directory:
        (directory / CARD_FILENAME).unlink(missing_ok=True)
    write_card(directory, render_adapter_card(read_config(directory), details), replaces or directory)
