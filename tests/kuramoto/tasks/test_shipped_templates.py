import re
from itertools import groupby
from pathlib import Path

import pytest

from kuramoto_hf.data.prompts import PromptFormat
from tests.kuramoto.tasks import shipped

MANUAL = Path(__file__).parents[3] / "docs" / "chats.md"


def iter_target_spans(example):
    """Yield the preceding tokens and the tokens of each target span."""
    index = 0
    for is_target, run in groupby(example["labels"], key=lambda label: label >= 0):
        tokens = list(run)
        if is_target:
            yield example["input_ids"][:index], tokens
        index += len(tokens)


def get_documented_results(name):
    rows = [
        line.strip("| ").split(" | ") for line in MANUAL.read_text(encoding="utf-8").splitlines() if line[:1] == "|"
    ]
    table = {item: row[1:] for row in rows for item in row[0].split(", ")}
    return table.get(name) or table.get(name.removesuffix("_training"))


@pytest.mark.parametrize("name", shipped.NAMES)
def test_template_targets_are_whole_replies_and_match_the_manual(name):
    default_task, results = shipped.build_task(name), []
    for kind, messages in shipped.CONVERSATIONS.items():
        task, examples, result = shipped.try_conversation(name, default_task, kind)
        results.append(result)
        if not examples:
            continue
        spans = [pair for example in examples for pair in iter_target_spans(example)]
        texts = [task.decode_tokens(tokens) for _, tokens in spans]
        replies = [str(message) for message in messages if message["role"] == "assistant"]
        assert [re.findall(r"SAID\d|ASKED", text) for text in texts] == [
            sorted(re.findall(r"SAID\d", item)) for item in replies
        ]
        stops = {task.processor.eos_token_id, *task.stop_token_ids}
        for (before, tokens), text in zip(spans, texts, strict=True):
            assert [index for index, token in enumerate(tokens) if token in stops] == [len(tokens) - 1], text
            assert '\\"' not in text
            thinking = task.decode_tokens(before).rstrip().endswith("<think>") + text.count("<think>")
            assert thinking <= text.count("</think>") <= 1, text
        prompts = re.findall(r"ASKED\d", str(messages))
        assert set(prompts) <= set(re.findall(r"ASKED\d", task.decode_tokens(spans[-1][0])))
        if kind != "tools":
            system = "ASKED0" if kind == "multi-turn" else None
            assert spans[0][0] == PromptFormat("chat").encode(task.processor, "ASKED1", system)
    assert get_documented_results(name) in (results, None)  # A newer TRL may have templates that the manual lacks.
