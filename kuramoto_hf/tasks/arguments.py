"""The command-line arguments that tasks read."""

# ruff: noqa: RUF009 (`declare_flag` returns a dataclass field)
from dataclasses import dataclass

from linsys_hf._shared.flags import declare_flag


@dataclass
class TaskArguments:
    task: str = "auto"
    max_length: int | None = declare_flag(
        None, "Maximum tokens per example; by default 1024, or the model's limit.", "--block_size", "--max_seq_length"
    )
    prompt_template: str = declare_flag("{prompt}", "A template for each prompt, such as 'summarize: {prompt}'.")
    chat: bool = declare_flag(False, "Format prompts and completions as single-turn conversations.")
    chat_template: str | None = declare_flag(None, "A Jinja file, or 'plain', to replace the tokenizer's template.")
    chat_template_kwargs: str | None = declare_flag(
        None, "Variables of the chat template, such as '{\"enable_thinking\": true}'."
    )
    missing_labels: list[str] | None = declare_flag(
        None, "The values that mark a missing label; replaces the defaults."
    )
    source_lang: str | None = declare_flag(None, "The language code of the prompts, for models such as NLLB and mBART.")
    target_lang: str | None = declare_flag(None, "The language code of the completions.")
    num_beams: int = declare_flag(1, "The number of beams for generation with a sequence-to-sequence model.")
