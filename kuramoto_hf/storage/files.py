"""The file names of a saved adapter, and locating them in a directory or a Hub repo. See docs/formats.md."""

import glob
import json
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, NoReturn

from huggingface_hub import snapshot_download

from linsys_hf._shared.errors import UserError

MODEL_TYPE = "kuramoto"
ADAPTER_CONFIG_NAME = "adapter_config.json"
ADAPTER_WEIGHTS_NAME = "adapter_model.safetensors"
MODEL_CONFIG_NAME = "config.json"
GENERATION_CONFIG_NAME = "generation_config.json"
REMOTE_MODULE = "kuramoto_remote"
# At the root of a Hub repo, PEFT's files would make the Auto classes ignore config.json.
HUB_SUBFOLDER = "adapter"
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")

# Listed by name, because a pattern could match a user's own kuramoto_*.py in the same directory.
_FORMAT_1_MODULES = "attachment block card dynamics fingerprint hub loading markdown matmul norms record replay saving"
ADAPTER_FILES = (
    *(ADAPTER_CONFIG_NAME, ADAPTER_WEIGHTS_NAME, MODEL_CONFIG_NAME, GENERATION_CONFIG_NAME, f"{REMOTE_MODULE}.py"),
    *(f"kuramoto_{name}.py" for name in [*_FORMAT_1_MODULES.split(), "staging"]),
)
PROCESSOR_CONFIGS = ("tokenizer_config.json", "tokenizer.json", "preprocessor_config.json", "processor_config.json")
# The usual names only. processors.py asks the processor itself for its complete list.
PROCESSOR_FILES = (
    *PROCESSOR_CONFIGS,
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "normalizer.json"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
    *("video_preprocessor_config.json", "chat_template.jinja", "chat_template.json"),
    "additional_chat_templates/*.jinja",
)
SAVED_FILES = (*ADAPTER_FILES, *PROCESSOR_FILES)


class CheckpointLocation(NamedTuple):
    """Where a model or an adapter was loaded from."""

    name: str
    """The repo or directory name that was passed to the loader."""
    root: Path
    """The local directory, or the repo's snapshot in the Hub cache."""
    commit: str | None
    options: dict[str, str]
    """`subfolder`, `variant` and `gguf_file`, if they were passed."""

    @property
    def directory(self) -> Path:
        return self.root / self.options.get("subfolder", "")


def select_hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the `from_pretrained` options that control where and how files are downloaded."""
    return {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}


def locate_adapter(
    source: str | Path, filenames: Iterable[str] = (), subfolder: str = "", **hub_options: Any
) -> CheckpointLocation:
    """Find the directory of an adapter's config. From a repo, only the config and `filenames` are downloaded."""
    root, commit = Path(source).expanduser().absolute(), None
    candidates = [PurePosixPath(subfolder), PurePosixPath(subfolder, HUB_SUBFOLDER)]
    if not root.is_dir():
        if root.exists() or str(source).count("/") != 1 or str(source).startswith((".", "/", "~")):
            raise FileNotFoundError(f"{source} is neither a directory nor the name of a Hub repo, such as owner/name.")
        patterns = [glob.escape(str(path / name)) for path in candidates for name in (ADAPTER_CONFIG_NAME, *filenames)]
        root = Path(snapshot_download(str(source), allow_patterns=patterns, **hub_options))
        commit = root.name
    for path in candidates:
        if (root / path / ADAPTER_CONFIG_NAME).is_file():
            return CheckpointLocation(str(source), root, commit, {"subfolder": str(path)} if path.parts else {})
    subfolders = sorted(path.parent.name for path in (root / subfolder).glob(f"*/{ADAPTER_CONFIG_NAME}"))
    hint = f" Pass one of {subfolders} as subfolder=." if subfolders else ""
    raise FileNotFoundError(f"{source} has no {ADAPTER_CONFIG_NAME}.{hint}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must contain a JSON object, not a {type(content).__name__}.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n", "utf-8")


def raise_on_remote_push(*args: Any, **kwargs: Any) -> NoReturn:
    raise UserError("Remote code does not upload. Call save_pretrained, and then kuramoto_hf.hub.push_folder.")
