"""Splitting a rendered conversation into the generation prompt, the reply and the stop token.

Templates differ in the message format that they accept and in what they silently omit. Both are detected by
rendering probe conversations.
"""

import bisect
import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, product
from typing import Any

import jinja2

from kuramoto_hf.data.conversations import REASONING, Conversation, Message
from linsys_hf._shared.errors import UserError

# For base models, which have no template. The newline after the colon keeps prompt and reply in separate tokens.
PLAIN_TEMPLATE = (
    "{% if tools %}{{ 'Tools:\\n' }}{{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
TEMPLATE_ADVICE = "Pass --chat_template plain, which renders everything, or another Jinja file."
THINK_START, THINK_END = "<think>", "</think>"
LEADING_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.S)
CLOSED_REASONING = re.compile(r"(</think>|<channel\|>)\s*$")
ESCAPED_THINK_END = "\ue000\ue001"
STANDARD_KEYS = {"role", "content", REASONING, "tool_calls", "tool_call_id"}
MAX_CACHED_STRUCTURES = 4096

PROBE_QUESTION = {"role": "user", "content": "Zq1qZ"}
PROBE_ANSWER = {"role": "assistant", "content": "Zq2qZ"}
PROBE_TEXT = "Zq3qZ"
PROBE_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
PROBE_TOOL = {"name": "Zq4qZ", "description": "f", "parameters": PROBE_PARAMETERS}
PROBE_CALL = {"type": "function", "function": {"name": "Zq4qZ", "arguments": {"x": "Zq5qZ"}}}
PROBE_RESULT = {"role": "tool", "content": "Zq6qZ"}


@dataclass(frozen=True)
class ChatTemplateFormat:
    """The message format that a template accepts."""

    content_parts: bool = False
    reasoning_key: str | None = None
    """If `None`, reasoning is inserted into the content between think tags."""
    has_developer_role: bool = True
    arguments_as_text: bool = False
    no_empty_content: bool = False
    requires_call_ids: bool = False
    """Whether tool calls and results need ids of nine characters."""
    wrapped_tools: bool = False


@dataclass
class Turn:
    prompt: str
    """The model's input at inference."""
    body: str
    terminator: str
    """The stop token, with any preceding whitespace. Empty if the template renders none."""
    trailer: str
    """The text after the stop token."""


def set_template_defaults(template: str, variables: dict[str, Any]) -> str:
    """Return `template` with `variables` as its defaults, so that the saved template renders as in training."""
    if unknown := [name for name in variables if not name.isidentifier() or name not in template]:
        raise UserError(f"--chat_template_kwargs: the chat template has no variable {unknown[0]!r}.")
    return "".join(f"{{% set {name} = {name} | default({value!r}) %}}" for name, value in variables.items()) + template


def _count_common_prefix(first: str, second: str) -> int:
    if second.startswith(first):
        return len(first)
    return bisect.bisect(range(1, len(first) + 1), False, key=lambda end: not second.startswith(first[:end]))


def _remove_markup(text: str) -> str:
    return "".join(text.replace(THINK_START, "").replace(THINK_END, "").split())


def _has_reasoning(message: Message) -> bool:
    match = LEADING_REASONING.match(message["content"])
    return bool(message.get(REASONING) or (match and match[1].strip()))


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.format = tokenizer, ChatTemplateFormat()
        added_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        special_tokens = sorted({*added_tokens, *tokenizer.all_special_tokens}, key=len, reverse=True)
        self.special_token = re.compile(r"\s*(" + "|".join(map(re.escape, special_tokens)) + ")")
        self._notes_by_structure: dict[int, list[str]] = {}
        self._detect_format()
        # A token between the reasoning and the answer cannot be the stop token.
        text = self._try_render([PROBE_QUESTION, PROBE_ANSWER | {REASONING: PROBE_TEXT}]).partition(PROBE_TEXT)[2]
        self.inner_tokens = set(self.special_token.findall(text.partition(PROBE_ANSWER["content"])[0]))
        text = self._try_render([PROBE_QUESTION, PROBE_ANSWER]).partition(PROBE_ANSWER["content"])[2]
        following_tokens = self.special_token.findall(text)
        self.stop_token = next((token for token in following_tokens if token not in self.inner_tokens), None)

    def _try_render(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        with suppress(ValueError):
            return self.render(Conversation(messages, tools or []))
        return ""

    def _select_format(self, candidates: list[Any], messages: list[Any], *expected: str) -> None:
        """Apply the first of `candidates` with which the rendered `messages` contain all `expected` strings."""
        original = self.format
        for changes in candidates:
            self.format = replace(original, **changes)
            text = self._try_render(messages, [PROBE_TOOL] if PROBE_RESULT in messages else None)
            # Single quotes show that the template printed a dict where it expects JSON text.
            if all(part in text for part in expected) and "{'x'" not in text:
                return
        self.format = original

    def _detect_format(self) -> None:
        question, answer = PROBE_QUESTION, PROBE_ANSWER
        candidates: list[Any] = [{"content_parts": value} for value in (False, True)]
        self._select_format(candidates, [question, answer], question["content"], answer["content"])
        candidates = [{"reasoning_key": key} for key in (REASONING, "thinking", "reasoning")]
        self._select_format(candidates, [question, answer | {REASONING: PROBE_TEXT}], PROBE_TEXT)
        candidates = [{"has_developer_role": value} for value in (True, False)]
        self._select_format(candidates, [{"role": "developer", "content": PROBE_TEXT}, question, answer], PROBE_TEXT)
        names = "arguments_as_text", "no_empty_content", "requires_call_ids", "wrapped_tools"
        candidates = [dict(zip(names, values, strict=True)) for values in product((False, True), repeat=len(names))]
        messages = [question, {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}, PROBE_RESULT, answer]
        self._select_format(candidates, messages, "Zq4qZ", "Zq5qZ", PROBE_RESULT["content"])

    def _convert_messages(self, messages: list[Message]) -> list[Message]:
        call_ids, converted = (f"call{index:05}" for index in count()), []
        pending_calls: list[tuple[Any, Message]] = []
        for original in messages:
            message = {key: value for key, value in original.items() if key not in (REASONING, "weight")}
            reasoning, role = original.get(REASONING), message["role"]
            if self.format.reasoning_key and role == "assistant" and not reasoning:
                match = LEADING_REASONING.match(message["content"])
                reasoning, message["content"] = (match[1].strip(), match[2]) if match else (None, message["content"])
            if reasoning and self.format.reasoning_key:
                message[self.format.reasoning_key] = reasoning
            elif reasoning:
                message["content"] = f"{THINK_START}\n{reasoning.strip()}\n{THINK_END}\n\n{message['content']}"
            if role == "developer" and not self.format.has_developer_role:
                message["role"] = "system"
            if calls := [dict(call) for call in message.get("tool_calls", ())]:
                pending_calls, message["tool_calls"] = [(call.get("id"), call) for call in calls], calls
                message["content"] = message["content"] or (None if self.format.no_empty_content else "")
            for call in calls:
                if self.format.requires_call_ids and len(str(call.get("id"))) != 9:
                    call["id"] = next(call_ids)
                if self.format.arguments_as_text:
                    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
                    call["function"] = call["function"] | {"arguments": arguments}
            if role == "tool" and pending_calls:
                pending_ids, call_id = [call_id for call_id, _ in pending_calls], message.get("tool_call_id")
                _, call = pending_calls.pop(pending_ids.index(call_id) if call_id in pending_ids else 0)
                message.setdefault("name", call["function"]["name"])
                message |= {"tool_call_id": call["id"]} if "id" in call else {}
            if self.format.content_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            converted.append(message)
        return converted

    def render(
        self, conversation: Conversation, *, add_generation_prompt: bool = False, keep_reasoning: bool = False
    ) -> str:
        messages = self._convert_messages(conversation.messages)
        if keep_reasoning and not self.format.reasoning_key and isinstance(content := messages[-1]["content"], str):
            # Some templates remove the reasoning from every reply, including the one that is trained on.
            messages[-1]["content"] = content.replace(THINK_END, ESCAPED_THINK_END)
        tools = [
            {"type": "function", "function": tool} if self.format.wrapped_tools and "function" not in tool else tool
            for tool in conversation.tools
        ]
        options = {"tools": tools or None, "tokenize": False, "add_generation_prompt": add_generation_prompt}
        try:
            text = self.tokenizer.apply_chat_template(messages, **options, **conversation.variables)
        except (jinja2.TemplateError, TypeError, LookupError, ValueError) as error:
            raise UserError(
                f"the chat template rejects this conversation: {str(error).rstrip('.')}. {TEMPLATE_ADVICE}"
            ) from error
        return text.replace(ESCAPED_THINK_END, THINK_END)

    def render_turn(self, conversation: Conversation, notes: list[str]) -> Turn:
        """Render the last message as the model should generate it. Raise if the template omits any content."""
        reply = conversation.messages[-1]
        notes += self._check_structure(conversation)
        turn = self._split_turn(conversation)
        if _has_reasoning(reply) and CLOSED_REASONING.search(turn.prompt):
            variable = "enable_thinking" if "enable_thinking" in str(self.tokenizer.chat_template) else "thinking"
            raise UserError(
                "a reply has reasoning, but the chat template's generation prompt disables it. "
                f"Pass --chat_template_kwargs '{{\"{variable}\": true}}'."
            )
        match = LEADING_REASONING.match(reply["content"])
        for text in (*(match.groups() if match else [reply["content"]]), reply.get(REASONING, "")):
            if _remove_markup(text) not in _remove_markup(turn.body):
                raise UserError(f"the chat template truncates or modifies the reply {text!r:.60}. {TEMPLATE_ADVICE}")
        if reply.get(REASONING) and not self.format.reasoning_key:
            notes.append(f"the chat template has no reasoning field, so reasoning is trained inside {THINK_START} tags")
        return turn

    def _split_turn(self, conversation: Conversation) -> Turn:
        *history, reply = conversation.messages
        prompt = self.render(replace(conversation, messages=history), add_generation_prompt=True)
        full_text = self.render(conversation, keep_reasoning=True)
        is_prefix = full_text.startswith(prompt)
        text = full_text[len(prompt) :] if is_prefix else self._find_reply(conversation, prompt, full_text)
        if prompt.rstrip().endswith(THINK_START):  # The prompt opens the reasoning, so the reply only closes it.
            text = re.sub(rf"^\s*({THINK_END})?\s*{THINK_START}", "", text)
            if THINK_END not in text:
                text = (f"\n{THINK_END}\n\n" if prompt.endswith("\n") else THINK_END) + text
        matches = list(self.special_token.finditer(text))
        quoted_count = str(reply).count(self.stop_token) if self.stop_token else 0
        stops = [match for match in matches if match[1] == self.stop_token][quoted_count:]
        if self.stop_token and not stops:  # A tool call may have its own stop token.
            stops = [match for match in matches[-1:] if not text[match.end() :].strip()]
        if not stops:
            return Turn(prompt, text, "", "")
        return Turn(prompt, text[: stops[0].start()], stops[0][0], text[stops[0].end() :])

    def _find_reply(self, conversation: Conversation, prompt: str, full_text: str) -> str:
        """Find the reply in `full_text` when the generation prompt is not a prefix of it."""
        history = replace(conversation, messages=conversation.messages[:-1])
        start = history_end = _count_common_prefix(self.render(history), prompt)
        if not full_text.startswith(prompt[:history_end]):
            # The template moved earlier content, such as the system prompt. Search for the end of the history.
            probe = self.render(replace(conversation, messages=[*history.messages, PROBE_ANSWER]))
            head = full_text[: _count_common_prefix(probe.rpartition(PROBE_ANSWER["content"])[0], full_text)]
            anchors = (prompt[max(0, history_end - size) : history_end] for size in (48, 24, 12, 6, 3))
            start = next((head.rfind(anchor) + len(anchor) for anchor in anchors if anchor in head), len(head))
        text = full_text[start:]
        prefix = re.sub(r"<[^<>]*$", "", text[: _count_common_prefix(prompt[history_end:], text)])
        return text[len(prefix) :]

    def _check_structure(self, conversation: Conversation) -> list[str]:
        """Call `_check_markers` once for each distinct sequence of roles and keys."""
        structure = [
            (message["role"], bool(message["content"].strip()), len(message.get("tool_calls", ())), *sorted(message))
            for message in conversation.messages
        ]
        key = hash((*structure, bool(conversation.tools), str(conversation.variables)))
        if key not in self._notes_by_structure:
            if len(self._notes_by_structure) == MAX_CACHED_STRUCTURES:
                self._notes_by_structure.clear()
            self._notes_by_structure[key] = self._check_markers(conversation)
        return self._notes_by_structure[key]

    def _check_markers(self, conversation: Conversation) -> list[str]:
        """Render `conversation` with a unique marker in each field, and check where each marker appears."""
        markers: list[tuple[str, str, str]] = []
        template = str(self.tokenizer.chat_template)

        def add_marker(description: str, section: str) -> str:
            markers.append((f"Zm{len(markers)}mZ", description, section))
            return markers[-1][0]

        def mark_message(message: Message, is_last: bool) -> Message:
            role, calls, marked = message["role"], message.get("tool_calls", []), dict(message)
            # A template may omit the reasoning of earlier replies, and the text that accompanies their tool calls.
            section, optional_section = ("body", "body") if is_last else ("prompt", "optional")
            if message["content"].strip():
                description = "the text that accompanies a tool call" if calls else f"a message with the role {role!r}"
                marked["content"] = add_marker(description, optional_section if calls else section)
            if REASONING in message:
                marked[REASONING] = add_marker("the reasoning", optional_section)
            if calls:
                name = "a tool call" if len(calls) == 1 else "one of several tool calls in a reply"
                marked["tool_calls"] = [
                    call
                    | {"function": {"name": add_marker(name, section), "arguments": {"x": add_marker(name, section)}}}
                    for call in calls
                ]
            for key in sorted(message.keys() - STANDARD_KEYS - ({"name"} if role == "tool" else set())):
                note = f"the key {key!r} of a message is not used by the chat template"
                if isinstance(message[key], str):
                    marked[key] = add_marker(note, "note")
                elif (key, message[key]) != ("weight", 0) and not re.search(rf"[.'\"]{re.escape(key)}\b", template):
                    add_marker(note, "note")
            return marked

        last_index = len(conversation.messages) - 1
        messages = [mark_message(message, index == last_index) for index, message in enumerate(conversation.messages)]
        tools = []
        if conversation.tools:
            name = add_marker("the list of tools (to train without it, pass its column to --ignore_columns)", "prompt")
            tools = [{"type": "function", "function": PROBE_TOOL | {"name": name}}]
        turn = self._split_turn(replace(conversation, messages=messages, tools=tools))
        for marker, description, section in sorted(markers, key=lambda item: item[2]):
            if section in ("body", "prompt") and marker not in getattr(turn, section):
                # `render_turn` reports a prompt that disables reasoning, with the variable that enables it.
                if not (description == "the reasoning" and CLOSED_REASONING.search(turn.prompt)):
                    raise UserError(f"the chat template omits {description}. {TEMPLATE_ADVICE}")
            elif section == "prompt" and marker in turn.body:
                raise UserError(f"the chat template renders {description} inside a later reply. {TEMPLATE_ADVICE}")
        return [
            note for marker, note, section in markers if section == "note" and marker not in turn.prompt + turn.body
        ]
