"""Causal language modelling on conversations, with the loss on the assistant's replies only."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

from kuramoto_hf.data import conversations
from kuramoto_hf.data.chat_templates import PLAIN_TEMPLATE, ChatTemplate, Turn, set_template_defaults
from kuramoto_hf.data.conversations import Conversation, Message, is_reply, parse_list
from kuramoto_hf.data.records import (
    Cells,
    InvalidRecordError,
    PreprocessingStats,
    Record,
    is_filled,
    normalize_name,
    parse_cell,
    to_text,
)
from kuramoto_hf.tasks.base import IGNORE_INDEX, ColumnSpec, TaskDetectionContext, register
from kuramoto_hf.tasks.causal import CausalTask
from kuramoto_hf.tasks.generation import GENERATION_CONFLICTS, PAIR_ROLES
from kuramoto_hf.tasks.text import build_text_key
from linsys_hf._shared.errors import UserError

CONTEXT_ROLES = {
    "system": ColumnSpec(
        "system system_prompt system_message system_instruction systeminstruction", "The system prompt.", optional=True
    ),
    "history": ColumnSpec("history", "Earlier turns, as [question, answer] pairs.", optional=True),
    "tools": ColumnSpec("tools functions", "The tools that the assistant may call.", optional=True),
    "reasoning": ColumnSpec("reasoning_content reasoning thinking", "The reasoning of the last reply.", optional=True),
    "chat_template_kwargs": ColumnSpec("chat_template_kwargs", "Chat template variables per record.", optional=True),
}


@dataclass
class Transcript:
    """The text of one example: a turn, and the spans of the earlier replies that its prompt contains unchanged."""

    turn: Turn
    earlier_spans: list[tuple[int, int]]


def _has_prefix(messages: list[Message], prefix: list[Message]) -> bool:
    """Ignore a system prompt that only `messages` has."""
    offset = int(bool(prefix) and messages[0]["role"] == "system" != prefix[0]["role"])
    return all(
        (first["role"], normalize_name(first["content"])) == (second["role"], normalize_name(second["content"]))
        for first, second in zip(messages[offset:], prefix, strict=False)
    )


def _has_empty_user_message(messages: list[Message]) -> bool:
    return any(message["role"] == "user" and not message["content"].strip() for message in messages)


@register
class Chat(CausalTask):
    prompt_kind, priority, target = "chat", 60, "messages"
    roles: ClassVar = {
        "messages": ColumnSpec(
            "messages conversations conversation contents", "Conversations, as lists of {role, content}."
        ),
        "completion": replace(PAIR_ROLES["completion"], default_names="completion", optional=True),
    } | CONTEXT_ROLES
    conflicts: ClassVar = GENERATION_CONFLICTS | {
        "response output answer": "If it is the last reply, pass it to --completion_column",
        "documents": "Add the documents to the messages",
    }
    supported_arguments: ClassVar[tuple[str, ...]] = "chat", "chat_template", "chat_template_kwargs"

    @classmethod
    def accepts(cls, context: TaskDetectionContext) -> bool:
        """`contents` is Gemini's name for the messages, and also a common name for plain text."""
        if context.columns.get("messages") == ["contents"]:
            return super().accepts(context) and isinstance(parse_cell(context.get_first("messages")), list)
        return super().accepts(context)

    def configure(self) -> None:
        super().configure()
        self.require_offsets()
        tokenizer, template_name = self.processor, self.arguments.chat_template
        if template_name and template_name != "plain":
            tokenizer.chat_template = Path(template_name).read_text(encoding="utf-8-sig")
        elif template_name or not tokenizer.chat_template:
            tokenizer.chat_template = ("{{ bos_token }}" if self.bos_tokens else "") + PLAIN_TEMPLATE
        if kwargs := self.arguments.chat_template_kwargs:
            if not isinstance(variables := parse_cell(kwargs), dict):
                raise UserError(f"--chat_template_kwargs must be a JSON object, not {kwargs!r}.")
            tokenizer.chat_template = set_template_defaults(tokenizer.get_chat_template(), variables)
        self.template = ChatTemplate(tokenizer)
        # Generation must stop at the token that ends a reply, which may differ from the tokenizer's end token.
        tokenizer.eos_token = self.template.stop_token or tokenizer.eos_token

    def get_raw_messages(self, cells: Cells) -> tuple[list[Any], list[Any]]:
        """Return the messages that are only context, and those whose replies are targets."""
        if not (messages := parse_list(cells.get_first("messages"), "messages")):
            raise InvalidRecordError(cells.describe_missing("messages"), "messages")
        return (messages, self.get_completion_messages(cells)) if "completion" in cells.by_role else ([], messages)

    def get_completion_messages(self, cells: Cells) -> list[Any]:
        value = parse_cell(cell := cells.get_first("completion"))
        items = value if isinstance(value, list) else [value]
        if items and all(
            isinstance(item, dict)
            and item.keys() & {"role", "from"}
            and item.keys() & {"content", "value", "tool_calls"}
            for item in items
        ):
            return items
        return [{"role": "assistant", "content": to_text(cell)}] if is_filled(cell) else []

    def _parse_messages(self, cells: Cells, tools: list[Any], notes: list[str]) -> list[Message]:
        """Combine the system prompt, history, context and target columns into one list."""
        history, context, targets = (
            conversations.parse_messages(raw_messages, tools, notes)
            for raw_messages in (conversations.parse_history(cells.get_first("history")), *self.get_raw_messages(cells))
        )
        # Preference data often repeats the prompt in the completion.
        context = [] if len(targets) > len(context) and _has_prefix(targets, context) else context
        messages = [*(message | {"weight": 0} for message in context), *targets]
        system_messages = [messages.pop(0)] if messages[0]["role"] in ("system", "developer") else []
        if system := conversations.parse_text(cells.get_first("system"), notes):
            if system_messages and system.strip() != system_messages[0]["content"].strip():
                raise UserError("the system column and the first message contain different system prompts.")
            system_messages = system_messages or [{"role": "system", "content": system}]
        return [*system_messages, *history, *messages]

    def read(self, cells: Cells) -> Record:
        notes: list[str] = []
        tools = conversations.parse_tools(cells.get_first("tools"))
        messages = self._parse_messages(cells, tools, notes)
        if self.labelled:
            end = max((index + 1 for index, message in enumerate(messages) if is_reply(message)), default=0)
            if not end:
                raise InvalidRecordError("it has no assistant reply", "messages")
            notes += ["the messages after the last reply are not used"] * (end < len(messages))
            del messages[end:]
        if is_reply(messages[-1]) and (reasoning := conversations.parse_text(cells.get_first("reasoning"), notes)):
            messages[-1].setdefault(conversations.REASONING, reasoning)
        reference = messages[-1]["content"] if is_reply(messages[-1]) else None
        prompt = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        if not any(message["content"].strip() or message.get("tool_calls") for message in prompt):
            raise InvalidRecordError("its prompt is empty", next(iter(self.roles)))
        if _has_empty_user_message(prompt):
            notes.append("a user message is empty")
        messages = messages if self.labelled else prompt
        variables: Any = next(iter(parse_list(cells.get_first("chat_template_kwargs"), "variables")), {})
        first_user = next((index for index, message in enumerate(messages) if message["role"] == "user"), len(messages))
        return {
            "conversation": Conversation(messages, tools, conversations.to_json_types(variables)),
            "reference": reference,
            "key": build_text_key(*(message["content"] for message in messages[: first_user + 1])),
            "finer_key": build_text_key(
                *(message["content"] for message in messages if message["role"] != "assistant")
            ),
            "notes": notes,
        }

    def check_records(self, records: Iterable[Record]) -> None:
        counts = Counter(_has_empty_user_message(record["conversation"].messages) for record in records)
        role = next(iter(self.roles))
        if counts[True] > counts[False] and role not in self.state.get("explicit_roles", ()):
            raise UserError(
                f"{counts[True]:,} of {counts.total():,} conversations have an empty user message. "
                f"If that is intended, pass --{role}_column {' '.join(self.columns[role])}."
            )

    def encode(self, records: Iterable[Record], stats: PreprocessingStats) -> Iterator[Record]:
        for record in records:
            notes: list[str] = []
            try:
                if not self.labelled:
                    text = self.template.render(record["conversation"], add_generation_prompt=True)
                    yield self.build_prompt_example(record, text, stats)
                    continue
                transcripts = self._build_transcripts(record["conversation"], notes)
            except UserError as error:
                raise UserError(f"{record['location']}: {error}") from error
            if len(transcripts) > 1:
                notes.append("the chat template rewrites earlier turns, so their replies are separate examples")
            for note in dict.fromkeys(notes):
                stats.add_note(note, record["location"])
            yield from self.build_examples(record, list(map(self._tokenize_transcript, transcripts)), stats)

    def _build_transcripts(self, conversation: Conversation, notes: list[str]) -> list[Transcript]:
        """Each reply follows its own generation prompt. Replies share a transcript where the template allows it."""
        transcripts: list[Transcript] = []
        messages, length_to_check = conversation.messages, 4 * self.max_length
        for index, message in enumerate(messages):
            if not is_reply(message):
                if message["role"] == "assistant" and message.get("weight") != 0:
                    notes.append("an empty reply is excluded from the loss")
                continue
            try:
                turn = self.template.render_turn(replace(conversation, messages=messages[: index + 1]), notes)
            except (UserError, IndexError):
                if index == len(messages) - 1 or any(earlier["role"] == "user" for earlier in messages[:index]):
                    raise
                notes.append("a greeting before the first user message is excluded from the loss")
                continue
            if transcripts and (span := self._find_reply_span(turn.prompt, transcripts[-1].turn)):
                transcripts[-1] = Transcript(turn, [*transcripts[-1].earlier_spans, span])
            else:
                transcripts.append(Transcript(turn, []))
            # Replies beyond max_length would be truncated, and each one costs a rendering of its whole history.
            if len(turn.prompt) > length_to_check:
                if len(self.tokenize([self.clip_text(turn.prompt, side="right")])[0]) >= self.max_length:
                    break
                length_to_check *= 2
        return transcripts

    def _find_reply_span(self, prompt: str, earlier: Turn) -> tuple[int, int] | None:
        """Return the span of the `earlier` reply in `prompt`, if it is unchanged and followed by a stop token."""
        text = (earlier.prompt + earlier.body).rstrip()
        match = self.template.special_token.match(prompt, len(text)) if prompt.startswith(text) else None
        if not match or match[1] in self.template.inner_tokens:
            return None
        self.stop_token_ids.add(self.processor.convert_tokens_to_ids(match[1]))
        return len(earlier.prompt), match.end()

    def _tokenize_transcript(self, transcript: Transcript) -> tuple[list[int], list[int]]:
        turn = transcript.turn
        text = turn.prompt + turn.body + turn.terminator
        spans = [*transcript.earlier_spans, (len(turn.prompt), len(text))]
        text = self.clip_text(text + turn.trailer, side="right")
        ids, starts, ends = self._tokenize_segments(text, [])
        # A token that crosses the end of a prompt cannot occur at inference.
        if boundaries := [start for start, _ in spans if start < len(text) and start not in ends]:
            segmented = self._tokenize_segments(text, boundaries)
            if self.decode_tokens(segmented[0]) == self.decode_tokens(ids):
                ids, starts, ends = segmented
        labels = [IGNORE_INDEX] * len(ids)
        for start, end in spans:
            target = slice(bisect_right(ends, start), max(bisect_left(starts, end), bisect_right(ends, end)))
            labels[target] = ids[target]
        if not turn.terminator:  # The model would otherwise not learn to stop.
            return ids + self.eos_tokens, labels + self.eos_tokens
        self.stop_token_ids.add(self.processor.convert_tokens_to_ids(turn.terminator.strip()))
        return ids, labels

    def _tokenize_segments(self, text: str, boundaries: list[int]) -> tuple[list[int], list[int], list[int]]:
        """Tokenize the segments between `boundaries` separately. Return the ids, start offsets and end offsets."""
        ids, starts, ends = [], [], []
        for offset, stop in pairwise([0, *boundaries, len(text)]):
            encoding = self.processor(
                text[offset:stop], add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            ids += encoding["input_ids"]
            starts += [offset + start for start, _ in encoding["offset_mapping"]]
            ends += [offset + end for _, end in encoding["offset_mapping"]]
        return ids, starts, ends


@register
class ChatPairs(Chat):
    """A prompt and a completion, each of which is text or a list of messages."""

    priority, target = 50, "completion"
    roles: ClassVar = PAIR_ROLES | CONTEXT_ROLES
    conflicts: ClassVar = GENERATION_CONFLICTS
    supported_arguments = (*Chat.supported_arguments, "prompt_template")

    @classmethod
    def accepts(cls, context: TaskDetectionContext) -> bool:
        has_messages = any(isinstance(context.get_first(role), list | dict) for role in PAIR_ROLES)
        has_context = any(context.get_first_filled(role) for role in ("system", "history", "tools"))
        return super().accepts(context) and (context.arguments.chat or has_messages or has_context)

    def get_raw_messages(self, cells: Cells) -> tuple[list[Any], list[Any]]:
        prompt = cells.get_first("prompt")
        if isinstance(prompt, str) and prompt.lstrip().startswith(
            ('[{"role"', "[{'role'", '[{"content"', "[{'content'")
        ):
            prompt = parse_cell(prompt)
        if not isinstance(prompt, list) or not prompt:
            prompt = [{"role": "user", "content": self.prompt_format.format_prompt(cells.require_text("prompt"))}]
        if not (completion := self.get_completion_messages(cells)) and self.labelled:
            raise InvalidRecordError(cells.describe_missing("completion"))
        return prompt, completion
