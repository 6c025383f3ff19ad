"""Updating a generated model card without losing the user's edits."""

import hashlib
import re

import yaml
from huggingface_hub.repocard import RepoCard

CARD_FILENAME = "README.md"
# These describe one set of weights, so their previous values are never kept.
_MODEL_SPECIFIC_KEYS = ("base_model", "base_model_relation", "pipeline_tag", "model-index")
_CHECKSUM_COMMENT = re.compile(r"<!-- generated \w+ -->")


def _append_checksum(text: str) -> str:
    """Append a checksum of `text` as an HTML comment, so that a later edit can be detected."""
    text = _CHECKSUM_COMMENT.sub("", text).replace("\r\n", "\n").strip()
    return f"{text}\n\n<!-- generated {hashlib.sha256(text.encode()).hexdigest()[:12]} -->"


def merge_card(new: str, old: str | None = None) -> str:
    """Return the card `new`, with the metadata that the user added to `old`, and the text of `old` if it was edited."""
    try:
        new_card, old_card = RepoCard(new), RepoCard((old or "---\n{}\n---\n").removeprefix("\ufeff"))
    except (ValueError, yaml.YAMLError):
        return old or new
    text = old_card.text.replace("\r\n", "\n").strip()
    if not text or text == _append_checksum(text):
        text = _append_checksum(new_card.text)
    old_metadata = {key: value for key, value in old_card.data.to_dict().items() if key not in _MODEL_SPECIFIC_KEYS}
    metadata = old_metadata | new_card.data.to_dict()
    if isinstance(old_metadata.get("tags"), list):
        metadata["tags"] = list(dict.fromkeys([*old_metadata["tags"], *metadata["tags"]]))
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---\n\n{text}\n"
