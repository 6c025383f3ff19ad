"""The flags that select a model and how it is loaded, shared by training and inference."""

import importlib.util
from dataclasses import dataclass
from typing import Literal

from linsys_hf._shared.errors import UserError
from linsys_hf._shared.flags import declare_flag

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
DEFAULT_OUTPUT_DIRECTORY = "kuramoto-output"


@dataclass
class ModelArguments:
    _argument_group_name = "model"

    model_name_or_path: str = declare_flag(DEFAULT_MODEL, "A hub name or a directory: a base model or a saved adapter.")
    model_revision: str | None = declare_flag(None, "A branch, tag or commit of the model.")
    tokenizer_name: str | None = declare_flag(None, "The tokenizer or image processor, if it is not the model's own.")
    trust_remote_code: bool = declare_flag(False, "Run the Python files that come with the model.")
    attn_implementation: str | None = declare_flag(None, "For example sdpa, eager or flash_attention_2.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = declare_flag(
        "auto", "The precision of the base model. The blocks always have float32 weights."
    )
    load_in_4bit: bool = declare_flag(False, "Quantize the base's linear layers to 4 bits (NF4) with bitsandbytes.")
    load_in_8bit: bool = declare_flag(False, "Quantize the base's linear layers to 8 bits with bitsandbytes.")
    shortcuts: bool = declare_flag(True, "Use fast paths that skip padding and unlabeled logits, with the same loss.")

    def __post_init__(self) -> None:
        if self.load_in_4bit and self.load_in_8bit:
            raise UserError("Pass --load_in_4bit or --load_in_8bit, not both.")
        if self.quantization_bits and not importlib.util.find_spec("bitsandbytes"):
            raise UserError(f"--load_in_{self.quantization_bits}bit requires bitsandbytes: pip install bitsandbytes")

    @property
    def quantization_bits(self) -> int | None:
        return 4 if self.load_in_4bit else 8 if self.load_in_8bit else None
