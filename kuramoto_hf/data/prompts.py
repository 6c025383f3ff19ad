"""`PromptFormat`: how a prompt is tokenized. It is saved with the tokenizer, so that inference matches training."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from kuramoto_hf.data.chat_templates import ChatTemplate
from kuramoto_hf.data.conversations import Conversation
from linsys_hf._shared.errors import UserError

TOKENIZER_CONFIG_KEY = "kuramoto_prompt"
FORMAT_VERSION = 1


def get_bos_tokens(tokenizer: Any) -> list[int]:
    """Return the special tokens that `tokenizer` prepends. Those that it appends would terminate a prompt."""
    with_special, bare = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (True, False))
    return with_special[: with_special.index(bare[0])] if bare and bare[0] in with_special else []


def prepend_bos_tokens(bos_tokens: list[int], ids: list[int]) -> list[int]:
    return ids if ids[: len(bos_tokens)] == bos_tokens else bos_tokens + ids


@dataclass(frozen=True)
class PromptFormat:
    kind: str
    """One of "text" (to continue), "pair", "chat" and "source" (for an encoder-decoder)."""
    template: str = "{prompt}"

    def format_prompt(self, prompt: str) -> str:
        text = self.template.replace("{prompt}", prompt)
        # A newline marks the end of the prompt, unless the prompt or the template already does.
        return text + "\n" if self.kind == "pair" and self.template.endswith("{prompt}") and text[-1:] != "\n" else text

    def encode(self, tokenizer: Any, prompt: str, system: str | None = None) -> list[int]:
        """Tokenize `prompt` for generation. `system` applies only to chats."""
        text = self.format_prompt(prompt)
        if self.kind == "chat":
            messages = [{"role": "system", "content": system}] if system else []
            conversation = Conversation([*messages, {"role": "user", "content": text}])
            text = ChatTemplate(tokenizer).render(conversation, add_generation_prompt=True)
            return tokenizer(text, add_special_tokens=False)["input_ids"]
        if self.kind == "source":
            return tokenizer(text)["input_ids"]
        return prepend_bos_tokens(get_bos_tokens(tokenizer), tokenizer(text, add_special_tokens=False)["input_ids"])

    def save_to(self, tokenizer: Any) -> None:
        tokenizer.init_kwargs[TOKENIZER_CONFIG_KEY] = {"version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> Self | None:
        if (saved := tokenizer.init_kwargs.get(TOKENIZER_CONFIG_KEY)) is None:
            return None
        if saved.get("version") != FORMAT_VERSION:
            raise UserError(f"The prompt format has version {saved.get('version')}; upgrade kuramoto-hf to read it.")
        return cls(saved["kind"], saved["template"])
