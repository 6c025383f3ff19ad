"""Every chat template that TRL ships, tested on four kinds of conversation.

`python -m tests.kuramoto.tasks.shipped` prints the table of docs/chats.md.
"""

import re
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

from transformers import LlamaConfig

from kuramoto_hf.data.records import Cells, PreprocessingStats
from kuramoto_hf.preprocessing.arguments import DataArguments
from kuramoto_hf.tasks.chat import Chat
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny

TEMPLATE_DIRECTORY = Path(find_spec("trl").submodule_search_locations[0]) / "chat_templates"
NAMES = sorted(path.stem for path in TEMPLATE_DIRECTORY.glob("*.jinja"))
# The templates come without their tokenizers, so their special tokens are identified by a pattern.
SPECIAL = r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|</assistant>"  # noqa: RUF001

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where."}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "ASKED0", "parameters": PARAMETERS}}]
CALL = {"id": "call_12345", "type": "function", "function": {"name": "forecast", "arguments": '{"city": "SAID1"}'}}


def build_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


# The assistant's text is marked SAID, and all other text ASKED.
CONVERSATIONS = {
    "plain": [build_message("user", "ASKED1"), build_message("assistant", "SAID1")],
    "multi-turn": [build_message("system", "ASKED0")]
    + [
        build_message(role, f"{word}{index}")
        for index in (1, 2)
        for role, word in (("user", "ASKED"), ("assistant", "SAID"))
    ],
    "reasoning": [
        build_message("user", "ASKED1"),
        build_message("assistant", "<think>\nSAID1\n</think>\n\nSAID2"),
        build_message("user", "ASKED2"),
        build_message("assistant", "SAID4", reasoning_content="SAID3"),
    ],
    "tools": [
        build_message("user", "ASKED1"),
        build_message("assistant", None, tool_calls=[CALL]),
        build_message("tool", "ASKED2", tool_call_id="call_12345"),
        build_message("assistant", "SAID2"),
    ],
}


def build_task(name, **flags):
    tokenizer = tiny.build_tokenizer()
    tokenizer.chat_template = (TEMPLATE_DIRECTORY / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(set(re.findall(SPECIAL, tokenizer.chat_template)))})
    return Chat(DataArguments(max_length=9000, **flags), {}, LlamaConfig(max_position_embeddings=9000), tokenizer)


def encode_messages(task, messages, tools=None):
    record = task.read(Cells({"messages": {"messages": messages}, "tools": {"tools": tools}}))
    return list(task.encode([record | {"index": 0, "location": "here"}], PreprocessingStats()))


def try_conversation(name, task, kind):
    """Return the task that encoded the conversation, its examples, and the entry for the table."""
    messages, tools = CONVERSATIONS[kind], TOOLS if kind == "tools" else None
    try:
        examples = encode_messages(task, messages, tools)
        return task, examples, "yes" if len(examples) == 1 else "separate"
    except UserError as error:
        if switch := re.search(r"--chat_template_kwargs '(.*)'", str(error)):
            task = build_task(name, chat_template_kwargs=switch[1])
            return task, encode_messages(task, messages), "switch"
        if "--chat_template plain" not in str(error):
            raise
        if kind == "tools" and "list of tools" in str(error):
            try:
                return task, encode_messages(task, messages), "calls only"
            except UserError:
                pass
        return task, [], "no"


def format_table(results):
    """`results` has a tuple for each name. TRL's variant for training is listed only where it differs."""
    groups = defaultdict(list)
    for name, result in results.items():
        if name.endswith("_training") and results.get(name.removesuffix("_training")) == result:
            continue
        groups[result].append(name)
    rows = [["Templates", *map(str.capitalize, CONVERSATIONS)], ["---"] * 5]
    rows += [[", ".join(names), *result] for result, names in sorted(groups.items(), reverse=True)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    tasks = {name: build_task(name) for name in NAMES}
    print(
        format_table(
            {
                name: tuple(try_conversation(name, task, kind)[2] for kind in CONVERSATIONS)
                for name, task in tasks.items()
            }
        )
    )
