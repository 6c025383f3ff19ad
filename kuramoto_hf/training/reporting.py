"""What a run reports: its console output, and the details of the model card, which contain no user records."""

import json
import math
import shlex
from pathlib import Path

from kuramoto_hf.data.prompts import PromptFormat
from kuramoto_hf.inference.report import format_table
from kuramoto_hf.preprocessing.summary import format_excerpt
from kuramoto_hf.storage.card import CardDetails
from kuramoto_hf.tasks.base import Task
from kuramoto_hf.training.arguments import FinetuneArguments

_PIPELINE_SNIPPET = """from transformers import pipeline

pipe = pipeline({tag!r}, REPO, trust_remote_code=True)
print(pipe({arguments}))"""
# For the tasks that have no pipeline in transformers 5.
_AUTO_CLASS_SNIPPET = """from transformers import {auto_class}, AutoTokenizer

model = {auto_class}.from_pretrained(REPO, trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained(REPO, trust_remote_code=True)
inputs = tokenizer({arguments}, return_tensors="pt")
{lines}
print(tokenizer.decode(answer, skip_special_tokens=True))"""
_GENERATE_LINES = "answer = model.generate(inputs.input_ids, max_new_tokens=50)[0]"
_SPAN_LINES = """outputs = model(**inputs)
answer = inputs.input_ids[0, outputs.start_logits.argmax() : outputs.end_logits.argmax() + 1]"""


def format_metrics(task: Task, before: dict[str, float], after: dict[str, float]) -> str:
    rows = [[name, before[f"eval_{name}"], after[f"eval_{name}"]] for name in ("loss", *task.metric_names)]
    return format_table(rows, ["validation", "before", "after"])


def format_samples(prompt: str, before: str, after: str) -> str:
    texts = {"Prompt": prompt, "Before": before, "After": after}
    return "\n".join(f"{title}:\n{format_excerpt(text)}" for title, text in texts.items())


def format_usage(arguments: FinetuneArguments, *, can_generate: bool) -> str:
    directory, trusts_code = arguments.training.output_dir, arguments.model.trust_remote_code
    call = f"load_kuramoto({json.dumps(directory, ensure_ascii=False)}{', trust_remote_code=True' * trusts_code})"
    lines = ["Load it with:", f"    from kuramoto_hf import load_kuramoto; model = {call}"]
    if can_generate:
        command = ["kuramoto", "generate", directory, *["--trust_remote_code"] * trusts_code, "--prompt", "Your text"]
        lines += ["Or try it with:", f"    {shlex.join(command)}"]
    return "\n".join(lines)


def format_resume_command(arguments: FinetuneArguments) -> str:
    repeated = [f"--{name}" for name in ("trust_remote_code", "push_to_hub") if arguments.explicit.get(name)]
    flags = shlex.join(["--output_dir", arguments.training.output_dir, "--resume_from_checkpoint", *repeated])
    return f"kuramoto finetune {flags}" if arguments.training.world_size == 1 else f"launch as before, with {flags}"


def _format_snippet(task: Task) -> str:
    tag, auto_class, arguments = task.pipeline_tag, task.auto_class.__name__, repr("Your text")
    if tag == "question-answering":
        arguments = '"Your question?", "A text with its answer."'
        return _AUTO_CLASS_SNIPPET.format(auto_class=auto_class, arguments=arguments, lines=_SPAN_LINES)
    if tag == "image-classification":
        snippet = _PIPELINE_SNIPPET.format(tag=tag, arguments='Image.new("RGB", (224, 224))')
        return f"from PIL import Image\n{snippet}  # Or Image.open(path)."
    if not task.has_head and (prompt_format := PromptFormat.from_tokenizer(task.processor)):
        prompt, is_chat = prompt_format.format_prompt("Your prompt"), prompt_format.kind == "chat"
        if prompt_format.kind == "source":
            return _AUTO_CLASS_SNIPPET.format(auto_class=auto_class, arguments=repr(prompt), lines=_GENERATE_LINES)
        arguments = f"{[{'role': 'user', 'content': prompt}] if is_chat else prompt!r}, max_new_tokens=50"
    elif tag == "token-classification":
        arguments += ', aggregation_strategy="first"'
    elif len(task.columns.get("text", ())) == 2:
        arguments = repr({"text": "Your first text", "text_pair": "Your second text"})
    if task.problem_type == "multi_label_classification":
        arguments += ", top_k=None"
    return _PIPELINE_SNIPPET.format(tag=tag, arguments=arguments)


def create_card_details(task: Task, dataset_name: str | None, results: dict[str, float]) -> CardDetails:
    metrics = {name: results[f"eval_{name}"] for name in ("loss", *task.metric_names)}
    return CardDetails(
        pipeline_tag=task.pipeline_tag,
        metrics={name: value for name, value in metrics.items() if math.isfinite(value)},
        dataset=None if dataset_name is None or Path(dataset_name).expanduser().exists() else dataset_name,
        snippet=_format_snippet(task),
    )
