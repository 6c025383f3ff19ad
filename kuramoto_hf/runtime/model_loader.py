"""Loading a base model or a saved adapter for a task, and the checks that need no weights."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoConfig, AutoTokenizer, BitsAndBytesConfig, PreTrainedModel
from transformers.utils import cached_file

from kuramoto_hf.preprocessing.specification import TaskSpecification
from kuramoto_hf.runtime.arguments import ModelArguments
from kuramoto_hf.runtime.precision import ComputeSettings
from kuramoto_hf.storage.backbone import list_head_names, load_pretrained
from kuramoto_hf.storage.checkpoint import read_checkpoint
from kuramoto_hf.storage.files import ADAPTER_CONFIG_NAME, HUB_SUBFOLDER
from kuramoto_hf.tasks.base import Task
from kuramoto_hf.tuner.inject import inject_kuramoto
from kuramoto_hf.tuner.loading import load_kuramoto
from linsys_hf._shared.console import convert_to_user_error
from linsys_hf._shared.errors import UserError


class ModelLoader:
    """Reads the configs of `model_name_or_path`, or of `checkpoint`. Weights are loaded only by the `load_*` calls.

    Attributes:
        adapter_config: the config of the saved adapter, or None for a base model.
        config: the base model's config, with the adapter's labels. Tasks complete it.
    """

    def __init__(self, arguments: ModelArguments, token: str | None = None, checkpoint: Path | None = None) -> None:
        self.arguments = arguments
        self.name = str(checkpoint or Path(arguments.model_name_or_path).expanduser())
        self.hub_options: dict[str, Any] = {"revision": arguments.model_revision, "token": token}
        self.trust_options = {"trust_remote_code": arguments.trust_remote_code}
        if not Path(self.name).is_dir():
            self.name = arguments.model_name_or_path
            if self.name.startswith((".", "/", "~")) or Path(self.name).exists():
                raise UserError(f"{self.name} is neither a directory nor the name of a hub repository.")
        is_adapter = self._has_file(ADAPTER_CONFIG_NAME) or self._has_file(f"{HUB_SUBFOLDER}/{ADAPTER_CONFIG_NAME}")
        self.adapter_config = adapter = read_checkpoint(self.name, **self.hub_options).config if is_adapter else None
        self.base_name, self.base_hub_options = self.name, self.hub_options
        if adapter:
            if not adapter.base_model_name_or_path:
                raise UserError(f"{self.name} does not name its base model. Use load_kuramoto(..., base=model).")
            self.base_name = adapter.base_model_name_or_path
            self.base_hub_options = self.hub_options | {"revision": adapter.revision} | adapter.base.load_options
        with convert_to_user_error(f"Cannot load the config of {self.base_name}"):
            self.config = AutoConfig.from_pretrained(self.base_name, **self.base_hub_options, **self.trust_options)
        if adapter and adapter.base.labels:
            self.config.id2label = adapter.base.labels
            self.config.label2id = {label: index for index, label in self.config.id2label.items()}
            self.config.problem_type = adapter.base.config.get("problem_type")
        self._saved_labels = dict(self.config.id2label)

    def _has_file(self, name: str) -> bool:
        with convert_to_user_error(f"Cannot read {self.name}"):
            return bool(cached_file(self.name, name, **self.hub_options, _raise_exceptions_for_missing_entries=False))

    def _has_saved_processor(self, processor_class: Any) -> bool:
        name = "tokenizer_config.json" if processor_class is AutoTokenizer else "preprocessor_config.json"
        return bool(self.adapter_config) and self._has_file(name)

    def _read_processor(self, processor_class: Any, name: str, **options: Any) -> Any:
        with convert_to_user_error(f"Cannot load the tokenizer or image processor of {name}", ImportError):
            return processor_class.from_pretrained(name, **options, **self.trust_options)

    def load_processor(self, processor_class: Any = AutoTokenizer) -> Any:
        """Load `tokenizer_name` if it is set, else the adapter's processor, else the base model's."""
        # The base's config is passed, because the config.json of an adapter would require its remote code.
        if self.arguments.tokenizer_name:
            name, options = self.arguments.tokenizer_name, {"token": self.hub_options["token"]}
        elif self._has_saved_processor(processor_class):
            name, options = self.name, self.hub_options | {"config": self.config}
        else:
            name, options = self.base_name, self.base_hub_options | {"config": self.config}
        processor = self._read_processor(processor_class, name, **options)
        if processor_class is not AutoTokenizer:
            return processor
        # A tokenizer also loads without its vocabulary files, and then has only its special tokens.
        if len(processor) <= len(processor.all_special_tokens) + 1:
            raise UserError(f"{name} has no tokenizer. Pass --tokenizer_name.")
        if self.arguments.tokenizer_name and len(processor) > (size := self.config.get_text_config().vocab_size):
            raise UserError(f"--tokenizer_name {name} has {len(processor):,} tokens, but vocab_size={size:,}.")
        return processor

    def load_specification(self, processor_class: Any) -> TaskSpecification:
        """Return the specification that is stored with the adapter's own processor, or else the default one."""
        if not self._has_saved_processor(processor_class):
            return TaskSpecification()
        processor = self._read_processor(processor_class, self.name, config=self.config, **self.hub_options)
        return TaskSpecification.from_processor(processor, Path(self.name))

    def was_trained_for(self, task_class: type[Task]) -> bool:
        adapter = self.adapter_config
        if not adapter or task_class.get_auto_class(self.config).__name__ not in adapter.base.auto_classes:
            return False
        default_type = "regression" if self.config.num_labels == 1 else "single_label_classification"
        return task_class.problem_type in (None, self.config.problem_type or default_type)

    def _create_meta_model(self, auto_class: Any) -> PreTrainedModel:
        with torch.device("meta"):
            return auto_class.from_config(copy.deepcopy(self.config), **self.trust_options)

    def check_task(self, task_class: type[Task]) -> None:
        auto_class = task_class.get_auto_class(self.config)
        is_remote = auto_class.__name__ in getattr(self.config, "auto_map", {})
        if type(self.config) not in auto_class._model_mapping and not is_remote:
            raise UserError(
                f"model_type={self.config.model_type!r} does not support the task {task_class.name}: transformers has "
                f"no {auto_class.__name__} for it. Use another model or other columns."
            )
        if self.adapter_config and not self.was_trained_for(task_class):
            head = " for ".join(filter(None, [self.adapter_config.base.model_class, self.config.problem_type]))
            raise UserError(f"{self.name} was trained in a {head}, not for the task {task_class.name}.")

    def check_block_settings(self, task_class: type[Task], block_settings: dict[str, Any]) -> None:
        """Try `block_settings` on a model without weights. Those of a saved adapter cannot change."""
        if not block_settings:
            return
        adapter, model = self.adapter_config, self._create_meta_model(task_class.get_auto_class(self.config))
        config = inject_kuramoto(model, **(adapter.settings if adapter else {}) | block_settings).active_peft_config
        for name in block_settings if adapter else ():
            key = "targets" if name in ("layers", "stack") else name
            requested, saved = getattr(config, key), getattr(adapter, key)
            if not (set(requested) <= set(saved or ()) if name == "modules_to_save" else requested == saved):
                value = list(saved) if key == "targets" else saved
                raise UserError(f"--{name} cannot change: the adapter {self.name} has {value}.")

    def find_task_defaults(self, task: Task, block_settings: dict[str, Any]) -> dict[str, Any]:
        """Return the default block settings of `task`, if a new adapter with `block_settings` supports them."""
        if self.adapter_config or not (defaults := task.get_block_defaults()):
            return {}
        try:
            inject_kuramoto(self._create_meta_model(task.auto_class), **defaults | block_settings)
        except UserError:
            return {}
        return defaults

    def check_labels(self, task: Task) -> None:
        if self.adapter_config and task.has_head and self.config.id2label != self._saved_labels:
            raise UserError(
                f"The head in {self.name} has the labels {list(self._saved_labels.values())[:20]}, but the data has "
                f"{list(self.config.id2label.values())[:20]}. Start from the base model."
            )

    def _list_unquantized_modules(self, task: Task, modules_to_save: Sequence[str]) -> list[str]:
        """Return the paths of the head and of `modules_to_save`, because quantized weights cannot be trained."""
        model = self._create_meta_model(task.auto_class)
        heads, suffixes = list_head_names(model), tuple(f".{name}" for name in modules_to_save)
        return [
            path
            for path, module in model.named_modules()
            if path in heads or module is model.get_output_embeddings() or f".{path}".endswith(suffixes)
        ]

    def _get_load_options(
        self, compute: ComputeSettings, task: Task | None, modules_to_save: Sequence[str]
    ) -> dict[str, Any]:
        dtype = compute.resolve_base_dtype(self.arguments.dtype, self.config)
        options: dict[str, Any] = {"dtype": dtype, **self.trust_options}
        if self.arguments.attn_implementation:
            options["attn_implementation"] = self.arguments.attn_implementation
        if bits := self.arguments.quantization_bits:
            options["device_map"] = {"": compute.device}
            options["quantization_config"] = BitsAndBytesConfig(
                **{f"load_in_{bits}bit": True},
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=dtype,
                llm_int8_skip_modules=task and self._list_unquantized_modules(task, modules_to_save),
            )
        return options

    def load_base(self, task: Task, compute: ComputeSettings, modules_to_save: Sequence[str] = ()) -> PreTrainedModel:
        """Load the base model with an untrained head, which is drawn from the global random number generator."""
        options = self._get_load_options(compute, task, modules_to_save) | self.base_hub_options
        with convert_to_user_error(f"Cannot load {self.base_name}", ImportError):
            base, _ = load_pretrained(task.auto_class, self.base_name, config=copy.deepcopy(self.config), **options)
        task.prepare_model(base, is_new=True)
        return base

    def load_adapter(self, task: Task | None, compute: ComputeSettings, *, is_trainable: bool = False) -> PeftModel:
        if not self.adapter_config:
            raise UserError(f"{self.name} is not a saved adapter: it has no {ADAPTER_CONFIG_NAME}.")
        options = self._get_load_options(compute, task, self.adapter_config.modules_to_save or ())
        model = load_kuramoto(self.name, is_trainable=is_trainable, **options, **self.hub_options)
        if task:
            task.prepare_model(model.get_base_model(), is_new=False)
        return model

    def load_trainable_model(self, task: Task, compute: ComputeSettings, block_settings: dict[str, Any]) -> PeftModel:
        """Load the saved adapter, or else the base model with new blocks of `block_settings`."""
        if self.adapter_config:
            return self.load_adapter(task, compute, is_trainable=True)
        modules_to_save = list(block_settings.get("modules_to_save", ()))
        base = self.load_base(task, compute, modules_to_save)
        if task.has_head:
            # A pretrained head of the right size is loaded rather than new, but it must learn these labels too.
            block_settings = block_settings | {"modules_to_save": modules_to_save + list_head_names(base)}
        return inject_kuramoto(base, **block_settings)
