"""The public looped transformer class, which adds loading of every checkpoint format, saving and uploading."""

import copy
import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME

from linsys_hf._shared import matmul
from linsys_hf._shared.atomic_write import write_directory_atomically
from linsys_hf._shared.cards import CARD_FILENAME, merge_card
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.hub import prepare_repo
from linsys_hf._shared.remote_code import bundle_modules
from linsys_hf.modeling import checkpoints, looped
from linsys_hf.modeling.card import render_model_card
from linsys_hf.modeling.checkpoints import PUBLISHED_FILENAME, find_file, read_config_fields
from linsys_hf.modeling.looped import LoopedTransformerConfig

_REMOTE_MODULE = "linsys_looped"
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_PUSH_OPTIONS = ("private", "token", "revision", "create_pr", "commit_message", "commit_description")
_WEIGHT_FILES = (SAFE_WEIGHTS_NAME, f"{SAFE_WEIGHTS_NAME}.index.json", "model-*-of-*.safetensors")


class Linear(nn.Linear):
    """`nn.Linear` that uses oneDNN where it is faster."""

    def forward(self, input: Tensor) -> Tensor:
        return matmul.linear(input, self.weight, self.bias)


class LoopedTransformer(looped.LoopedTransformer):
    """A transformer block, applied repeatedly, that solves linear systems over GF(p). `looped.py` has the loop."""

    def __init__(self, config: LoopedTransformerConfig) -> None:
        super().__init__(config)
        for module in self.block.modules():
            if type(module) is nn.Linear:
                module.__class__ = Linear

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Any, *args: Any, checkpoint: str | None = None, **kwargs: Any
    ) -> Any:
        """Load a saved model, the authors' repo, a checkpoint file, or `"bundled"`.

        `checkpoint` names a file or a checkpoint directory within the repo or directory. The other arguments are those
        of transformers. A missing, unexpected or mismatched tensor is an error.
        """
        if pretrained_model_name_or_path is None:
            return super().from_pretrained(None, *args, **kwargs)
        name = os.fspath(pretrained_model_name_or_path)
        hub_options = {option: kwargs.pop(option) for option in _HUB_OPTIONS if option in kwargs}
        if os.path.isfile(name) and checkpoint is None:
            return cls.from_checkpoint(name, **kwargs)
        if checkpoint is not None and not Path(checkpoint).suffix:
            hub_options["subfolder"], checkpoint = Path(hub_options.get("subfolder") or "", checkpoint).as_posix(), None
        if os.path.isdir(name) and hub_options.get("subfolder"):
            name = os.path.join(name, hub_options.pop("subfolder"))
        is_bundled = name == checkpoints.BUNDLED_NAME and not os.path.exists(name)
        source = str(checkpoints.BUNDLED_DIRECTORY) if is_bundled else name
        checkpoints.check_not_training_state(checkpoint or "")

        filename = checkpoint or PUBLISHED_FILENAME
        if name == checkpoints.PUBLISHED_REPO:  # Its config.json is not a transformers config, so it is not fetched.
            kwargs = ({} if "config" in kwargs else checkpoints.PUBLISHED_SIZES) | kwargs
        elif (
            read_config_fields(find_file(source, Path(filename).with_name(CONFIG_NAME).as_posix(), hub_options))
            and checkpoint is None
            and any(find_file(source, weights_name, hub_options) for weights_name in _WEIGHT_FILES[:2])
        ):
            try:
                return super().from_pretrained(source, *args, **hub_options, **kwargs)
            except SafetensorError as error:
                raise UserError(f"The weights of {source} are corrupt: {error}") from error
        if (path := find_file(source, filename, hub_options)) is None:
            expected = checkpoint or f"{CONFIG_NAME} of a looped transformer with weights, and no {PUBLISHED_FILENAME}"
            raise FileNotFoundError(f"{source} has no {expected}.")
        if not os.path.isdir(source):
            kwargs.setdefault("provenance", f"{source}, {filename}")
        is_default_file = checkpoint is None and not hub_options.get("subfolder")
        return _set_name_or_path(cls.from_checkpoint(path, **kwargs), source if is_default_file else "")

    @classmethod
    def from_checkpoint(
        cls, path: str | os.PathLike[str], *, config: LoopedTransformerConfig | None = None, **kwargs: Any
    ) -> Any:
        """Load a local state dict in either of the authors' key layouts.

        The shapes do not determine `num_attention_heads` and `num_unknowns`. Pass them, unless a config.json of this
        model is in the same directory or the shapes are those of the published model.
        """
        weights = checkpoints.read_checkpoint(os.fspath(path))
        config_fields = {field.name for field in dataclasses.fields(LoopedTransformerConfig)} - {"dtype"}
        overrides = {name: kwargs.pop(name) for name in config_fields & kwargs.keys()}
        config = copy.deepcopy(config) if config else checkpoints.infer_config(Path(path), weights, overrides)
        config.update(overrides)
        return _set_name_or_path(super().from_pretrained(None, config=config, state_dict=weights, **kwargs), "")

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, **kwargs: Any
    ) -> None:
        """Write the weights, config, remote code and model card, replacing an earlier model atomically."""
        if not is_main_process:
            return
        card_path = Path(save_directory, CARD_FILENAME)
        should_push, repo_id = kwargs.pop("push_to_hub", False), kwargs.pop("repo_id", card_path.parent.name)
        push_options = {name: kwargs.pop(name) for name in _PUSH_OPTIONS if name in kwargs}
        with write_directory_atomically(save_directory, _WEIGHT_FILES) as staging_directory:
            old_card = card_path.read_text("utf-8") if card_path.exists() else None
            self._write_files(staging_directory, "path/to/this/model", old_card, **kwargs)
        if should_push:
            self.push_to_hub(repo_id, **push_options)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        commit_message: str = "Upload a looped transformer",
        commit_description: str | None = None,
        **options: Any,
    ) -> CommitInfo:
        """Upload what `save_pretrained` writes, in one commit. Takes `private`, `token`, `revision` and `create_pr`."""
        repo = prepare_repo(repo_id, self.config.model_type, **options)
        with tempfile.TemporaryDirectory() as directory:
            self._write_files(Path(directory), repo.repo_id, None)
            return repo.upload_directory(
                directory, _WEIGHT_FILES, commit_message=commit_message, commit_description=commit_description
            )

    def _write_files(self, directory: Path, repo_id: str, old_card: str | None, **options: Any) -> None:
        self.config.auto_map = {
            "AutoConfig": f"{_REMOTE_MODULE}.LoopedTransformerConfig",
            "AutoModel": f"{_REMOTE_MODULE}.LoopedTransformer",
        }
        super().save_pretrained(directory, **options)
        (directory / f"{_REMOTE_MODULE}.py").write_text(bundle_modules(looped.__name__), "utf-8")
        card = render_model_card(self.config, self.num_parameters(), repo_id)
        (directory / CARD_FILENAME).write_text(merge_card(card, old_card), "utf-8")


def _set_name_or_path(loaded: Any, name: str) -> Any:
    """Adapters reload their base by `name_or_path`, so it must identify these weights or be empty."""
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.name_or_path = model.config.name_or_path = name
    return loaded


AutoConfig.register(LoopedTransformerConfig.model_type, LoopedTransformerConfig)
AutoModel.register(LoopedTransformerConfig, LoopedTransformer)
