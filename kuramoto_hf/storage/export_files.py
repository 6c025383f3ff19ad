"""The files of a standalone export, as they are written and uploaded."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from kuramoto_hf.storage.card import CardDetails, escape_markdown, render_auto_class_snippet, render_card
from kuramoto_hf.storage.config import BaseInfo
from kuramoto_hf.storage.files import GENERATION_CONFIG_NAME, MODEL_CONFIG_NAME, PROCESSOR_FILES, read_json
from kuramoto_hf.storage.standalone import EXPORT_MODULE, parse_exported_adapters

EXPORT_FILES = (
    *(MODEL_CONFIG_NAME, SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, "model-?????-of-?????.safetensors"),
    *(GENERATION_CONFIG_NAME, f"{EXPORT_MODULE}.py", *PROCESSOR_FILES),
)


def read_export_config(directory: Path) -> dict[str, Any] | None:
    """Return the config of the export in `directory`, or None if it contains no export."""
    config = read_json(path) if (path := directory / MODEL_CONFIG_NAME).is_file() else {}
    return config if "kuramoto" in config else None


def list_model_files(directory: Path) -> list[Path]:
    """Return the weights, code and generation config of an export. Raises if a shard is missing."""
    index_path = directory / SAFE_WEIGHTS_INDEX_NAME
    names = {SAFE_WEIGHTS_NAME, f"{EXPORT_MODULE}.py"}
    if index_path.is_file() and not (directory / SAFE_WEIGHTS_NAME).is_file():
        shards = {Path(name).name for name in read_json(index_path)["weight_map"].values()}
        names = names - {SAFE_WEIGHTS_NAME} | {index_path.name, *shards}
    if missing := sorted(name for name in names if not (directory / name).is_file()):
        raise FileNotFoundError(f"The export in {directory} lacks {', '.join(missing)}.")
    return [directory / name for name in sorted({*names, GENERATION_CONFIG_NAME}) if (directory / name).is_file()]


def render_export_card(model_config: dict[str, Any], repo_id: str = ".", tags: list[str] | None = None) -> str:
    description = model_config["kuramoto"]
    config = replace(
        parse_exported_adapters(description, model_config.get("settle_steps"))[0],
        base_model_name_or_path=description["base_model"],
        base=BaseInfo(auto_classes=description["auto_classes"], config=model_config),
    )
    base = escape_markdown(config.hub_name) if config.hub_name else "A base model"
    usage = [
        "# Kuramoto model",
        f"{base} with trained Kuramoto oscillator blocks, as one model. It requires only torch and transformers.",
        render_auto_class_snippet(config, repo_id),
        "To change the step count, pass `steps=` to `from_pretrained`, or `settle_steps=` to a call.",
    ]
    return render_card(config, CardDetails(), repo_id, tags, "finetune", usage)
