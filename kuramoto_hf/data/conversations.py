"""Converting conversation formats (OpenAI, Anthropic, Gemini, ShareGPT, Alpaca) to the messages of transformers.

A converted message has a `role` and a string `content`. An assistant message may also have `reasoning_content`,
`tool_calls` with dict arguments, and `weight=0` if it is excluded from the loss. Other keys go to the chat template.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from kuramoto_hf.data.records import is_filled, normalize_name, parse_cell, to_text
from linsys_hf._shared.errors import UserError

Message = dict[str, Any]

ROLE_ALIASES = (
    {role: role for role in ("system", "developer", "user", "assistant", "tool")}
    | {"human": "user"}
    | dict.fromkeys(("gpt", "model", "bot", "ai", "function_call", "tool_call"), "assistant")
    | dict.fromkeys(("function", "ipython", "observation", "function_response", "tool_response"), "tool")
)
REASONING = "reasoning_content"
TEXT_PART_TYPES = "text", "input_text", "output_text", "refusal"
TEXT_KEYS = "content", "text", "value", "parts"
METADATA_KEYS = {"type", "content_type", "role", "name", "id", "tool_call_id", "cache_control", "signature", "status"}


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of the chat template."""


def is_reply(message: Message) -> bool:
    has_body = message["content"].strip() or message.get("tool_calls") or message.get(REASONING)
    return message["role"] == "assistant" and bool(has_body) and message.get("weight") != 0


def to_json_types(value: Any) -> Any:
    """Replace the `Decimal`s and dates from the readers, which templates cannot serialize."""
    return json.loads(json.dumps(value, default=lambda item: float(item) if hasattr(item, "real") else str(item)))


def parse_list(cell: Any, description: str) -> list[Any]:
    value = parse_cell(cell)
    if not is_filled(value):
        return []
    if not isinstance(value, list | dict):
        raise UserError(f"expected a list of {description}, found {value!r:.60}, which is not a valid JSON list.")
    return value if isinstance(value, list) else [value]


def parse_tools(cell: Any) -> list[Any]:
    tools = [to_json_types(parse_cell(tool)) for tool in parse_list(cell, "tools")]
    for tool in tools:
        if not isinstance(tool, dict) or "name" not in (function := tool.get("function", tool)):
            raise UserError(f"expected a tool with a name, found {tool!r:.60}.")
        if isinstance(parameters := parse_cell(function.get("parameters")), dict):
            function["parameters"] = parameters
            # In a file exported from Arrow, each tool has the parameters of all other tools, as nulls.
            for name in [name for name, schema in (parameters.get("properties") or {}).items() if schema is None]:
                del parameters["properties"][name]
    return tools


def _parse_tool_call(raw: Any, tools: list[Any]) -> Message:
    if not isinstance(call := parse_cell(raw), dict) or not isinstance(function := call.get("function") or call, dict):
        raise UserError(f"expected a tool call with a name and arguments, found {raw!r:.60}.")
    cell = next((function[key] for key in ("arguments", "parameters", "input", "args") if key in function), None)
    arguments = parse_cell(cell) if is_filled(cell) else {}
    if not isinstance(arguments, dict) or not function.get("name"):
        raise UserError(f"a tool call needs a name, and a JSON object as its arguments, but found {raw!r:.100}.")
    for tool in (tool.get("function", tool) for tool in tools):
        if tool["name"] == function["name"] and isinstance(tool.get("parameters"), dict):
            declared = tool["parameters"].get("properties") or {}
            arguments = {name: value for name, value in arguments.items() if value is not None or name in declared}
    call_id = {"id": call["id"]} if call.get("id") else {}
    return call_id | {"type": "function", "function": {"name": function["name"], "arguments": to_json_types(arguments)}}


def _pop_first(message: Message, *keys: str) -> Any:
    """Remove and return the first non-empty value among `keys`. Any other remains, and is reported as unused."""
    return next((message.pop(key) for key in keys if is_filled(message.get(key))), None)


def _extract_text(value: Any, notes: list[str], keys: tuple[str, ...] = TEXT_KEYS) -> str:
    """Concatenate the text in a string, list or dict: that under `keys`, or else under every non-metadata key."""
    if isinstance(value, list):
        return "".join(_extract_text(item, notes) for item in value)
    if not isinstance(value, dict):
        return to_text(value)
    present = [key for key, item in value.items() if item not in (None, "", [], {}) and key != "type"]
    used = [key for key in keys if key in present] or [
        key for key in present if key not in METADATA_KEYS and not isinstance(value[key], bool)
    ]
    if ambiguous := [key for key in present if key not in {*used, *METADATA_KEYS} and isinstance(value[key], str)]:
        raise UserError(f"a content part has text under both {used[0]!r} and {ambiguous[0]!r}. Merge or remove one.")
    notes += [f"the key {key!r} of a content part is not used" for key in present if key not in used]
    return "".join(dict.fromkeys(_extract_text(value[key], notes) for key in used))


def _get_part_type(part: Any) -> str:
    """Gemini and Bedrock have no `type` key: the part's only key is its type."""
    if not isinstance(part, dict):
        return "text"
    if part.get("thought") is True:
        return "thinking"
    keys = [key for key, value in part.items() if is_filled(value)]
    default = "text" if not keys or set(keys) & set(TEXT_KEYS) else keys[0]
    return part.get("type") or part.get("content_type") or default


def _add_parts(message: Message, parts: list[Any], notes: list[str]) -> list[Message]:
    """Merge content `parts` into `message`. Return the tool results among them, which are separate messages."""
    tool_results = []
    for part in parts:
        part_type = _get_part_type(part)
        if part_type in TEXT_PART_TYPES:
            message["content"] += _extract_text(part, notes)
        elif part_type in ("thinking", "reasoning"):
            text = _extract_text(part, notes, ("thinking", "reasoning", *TEXT_KEYS))
            message[REASONING] = message.get(REASONING, "") + text
        elif part_type in ("tool_use", "tool_call"):
            message.setdefault("tool_calls", []).append(part)
        elif part_type == "tool_result":
            fields = {key: value for key, value in part.items() if key != "type"}
            fields["tool_call_id"] = fields.pop("tool_use_id", None)
            tool_results.append({"content": ""} | fields | {"role": "tool"})
        else:
            raise UserError(f"a message has a part of type {part_type!r}, but only text is supported.")
    return tool_results


def _parse_message(raw: Any, tools: list[Any], notes: list[str]) -> list[Message]:
    if not isinstance(raw := parse_cell(raw), dict):
        raise UserError(f"expected a message with a role and content, found {raw!r:.60}.")
    # Arrow gives every message the keys of all other messages, filled with None.
    fields = {normalize_name(key): value for key, value in raw.items() if value is not None}
    speaker = normalize_name(str(_pop_first(fields, "role", "from", "speaker")))
    if speaker not in ROLE_ALIASES:
        raise UserError(f"a message has the role {speaker!r}. The roles are: {', '.join(ROLE_ALIASES)}.")
    message: Message = {"role": ROLE_ALIASES[speaker], "content": ""}
    content = _pop_first(fields, "content", "value", "text", "parts", "refusal")
    content = fields.get("content", fields.get("value")) if content is None else content
    calls = parse_list(_pop_first(fields, "tool_calls", "function_call"), "tool calls")
    if reasoning := _pop_first(fields, REASONING, "reasoning", "thinking"):
        message[REASONING] = _extract_text(reasoning, notes)
    tool_results = []
    has_typed_parts = isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") in TEXT_PART_TYPES for part in content
    )
    if speaker.endswith("_call"):
        calls += parse_list(content, "tool calls")
    elif message["role"] == "tool" and isinstance(content, dict | list) and not (has_typed_parts and content):
        message["content"] = json.dumps(to_json_types(content), ensure_ascii=False)
    else:
        tool_results = _add_parts(message, content if isinstance(content, list) else [content], notes)
    if calls := [*message.pop("tool_calls", []), *calls]:
        message["tool_calls"] = [_parse_tool_call(call, tools) for call in calls]
    for key in ("weight", "train", "training", "loss"):
        if fields.get(key) in (0, 1) and fields.pop(key) == 0:
            message["weight"] = 0
    if message["role"] != "assistant" and (calls or REASONING in message):
        raise UserError(f"a {speaker} message has tool calls or reasoning, which only assistant messages can have.")
    fields = {key: to_json_types(value) for key, value in fields.items() if is_filled(value)}
    if not (message["content"].strip() or calls or REASONING in message or tool_results):
        text_keys = [key for key in fields if key not in METADATA_KEYS and isinstance(fields[key], str | list | dict)]
        if text_keys:
            raise UserError(f"a message has no content, but the keys {text_keys}. Put its text under 'content'.")
    results = [result for item in tool_results for result in _parse_message(item, tools, notes)]
    return results if results and not message["content"] else [*results, message | fields]


def parse_messages(raw_messages: list[Any], tools: list[Any], notes: list[str]) -> list[Message]:
    """Convert `raw_messages`, and append a note to `notes` for each key that is not used."""
    messages: list[Message] = []
    for message in (message for raw in raw_messages for message in _parse_message(raw, tools, notes)):
        previous = messages[-1] if messages else {}
        has_only_calls = "tool_calls" in message and not message["content"] and len(message) == 3
        if has_only_calls and previous.get("role") == "assistant" and "weight" not in previous:
            # ShareGPT stores the text of a reply and each of its calls as separate messages.
            previous["tool_calls"] = [*previous.get("tool_calls", []), *message["tool_calls"]]
        else:
            messages.append(message)
    return messages


def parse_text(cell: Any, notes: list[str]) -> str:
    """Return the text of a cell that contains a string, content parts or a message, such as a system prompt."""
    value = parse_cell(cell)
    parts = value.get("parts") if isinstance(value, dict) else value
    # A string that is valid JSON is literal text, unless it has the form of content parts.
    is_parts = isinstance(parts, list) and all(isinstance(part, dict) and "text" in part for part in parts)
    value = value if is_parts else cell
    message = {"content": ""}
    _add_parts(message, value if isinstance(value, list) else [value], notes)
    return message["content"] if message["content"].strip() else ""


def parse_history(cell: Any) -> list[Any]:
    """Convert Alpaca's `history`, a list of `[question, answer]` pairs, to raw messages."""
    messages = []
    for turn in parse_list(cell, "earlier turns"):
        if not isinstance(turn, list):
            messages.append(turn)
        elif len(turn) == 2:
            messages += [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
        else:
            raise UserError(f"expected a question and its answer in the history, found {turn!r:.60}.")
    return messages
