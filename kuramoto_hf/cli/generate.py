"""`kuramoto generate`: generate text with a saved adapter."""

import sys
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from transformers import TextStreamer, set_seed

from kuramoto_hf.data.prompts import PromptFormat
from kuramoto_hf.inference.arguments import create_inference_parser
from kuramoto_hf.inference.loader import SavedAdapter
from kuramoto_hf.modeling.schedule import settle_steps
from kuramoto_hf.tasks.generation import configure_generation
from linsys_hf._shared.errors import UserError
from linsys_hf._shared.flags import FlagParser, build_dataclass, declare_flag
from linsys_hf._shared.hardware import has_fast_bfloat16


@dataclass
class GenerateArguments:
    _argument_group_name = "generation"

    prompt: str | None = declare_flag(None, "It is formatted as in training; by default, standard input.")
    system: str | None = declare_flag(None, "A system message, for a chat model.")
    raw: bool = declare_flag(False, "Pass the prompt to the model unformatted.")
    max_new_tokens: int = declare_flag(100, "The maximum number of tokens to generate.")
    temperature: float = declare_flag(0.7, "The sampling temperature; 0 selects greedy decoding.")
    top_p: float = declare_flag(0.95, "The probability mass for nucleus sampling.")
    seed: int | None = declare_flag(None, "The seed for reproducible sampling.")
    settle_steps: int | None = declare_flag(None, "Override the step count of the blocks.")
    base: bool = declare_flag(False, "Disable the adapter.")

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1 or not self.temperature >= 0 or not 0 < self.top_p <= 1:
            raise UserError("--max_new_tokens must be positive, --temperature at least 0, and --top_p in (0, 1].")


def create_parser() -> FlagParser:
    return create_inference_parser("generate", "Generate text with a saved adapter.", GenerateArguments, ())


def _select_prompt_format(arguments: GenerateArguments, tokenizer: Any, is_encoder_decoder: bool) -> PromptFormat:
    raw = PromptFormat("source" if is_encoder_decoder else "text")
    default = PromptFormat("chat") if tokenizer.chat_template and not is_encoder_decoder else raw
    prompt_format = raw if arguments.raw else PromptFormat.from_tokenizer(tokenizer) or default
    if arguments.system is not None and prompt_format.kind != "chat":
        raise UserError("--system requires an adapter that was trained on chats, and is not supported with --raw.")
    return prompt_format


def main(argv: list[str]) -> None:
    flags = create_parser().parse_explicit_arguments(argv)
    arguments = build_dataclass(GenerateArguments, flags)
    prompt = (
        sys.stdin.read().removesuffix("\n") if "prompt" not in flags and not sys.stdin.isatty() else arguments.prompt
    )
    if not prompt:
        raise UserError("Pass a prompt with --prompt or on standard input.")
    adapter = SavedAdapter(flags, use_trained_precision=has_fast_bfloat16(use_cpu=True))
    model = adapter.load_model()
    if not model.can_generate():
        raise UserError(f"{adapter.loader.name} is a {type(model.get_base_model()).__name__}, which cannot generate.")
    tokenizer, is_encoder_decoder = adapter.loader.load_processor(), model.config.is_encoder_decoder
    configure_generation(model.get_base_model(), tokenizer)
    prompt_format = _select_prompt_format(arguments, tokenizer, is_encoder_decoder)
    input_ids = torch.tensor([prompt_format.encode(tokenizer, prompt, arguments.system)], device=model.device)

    max_new_tokens, prompt_length = arguments.max_new_tokens, input_ids.shape[1]
    if limit := getattr(model.config.get_text_config(), "max_position_embeddings", None):
        if prompt_length >= limit:
            raise UserError(f"The prompt has {prompt_length:,} tokens, but the model's limit is {limit:,}.")
        max_new_tokens = min(max_new_tokens, limit - (1 if is_encoder_decoder else prompt_length))
    sampling = {"temperature": arguments.temperature, "top_p": arguments.top_p} if arguments.temperature else {}
    if arguments.seed is not None:
        set_seed(arguments.seed)
    with (
        model.disable_adapter() if arguments.base else nullcontext(),
        nullcontext() if arguments.settle_steps is None else settle_steps(model, arguments.settle_steps),
    ):
        model.generate(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            do_sample=bool(sampling),
            num_beams=1,
            max_length=None,
            max_new_tokens=max_new_tokens,
            streamer=TextStreamer(tokenizer, skip_prompt=prompt_format.kind != "text", skip_special_tokens=True),
            **sampling,
        )
