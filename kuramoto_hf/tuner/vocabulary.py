"""The spelling of each token of a vocabulary, from which calibration labels the tokens that its examples lack."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

SENTENCE_TERMINATORS = frozenset(".?!;\n。？！；।؟")  # noqa: RUF001
# Tokenizers number their tokens by decreasing frequency. This many of each kind count as frequent.
FREQUENT_WORD_COUNT, FREQUENT_CAPITALIZED_COUNT = 2000, 300


class Spelling(NamedTuple):
    """Boolean flags, each with one entry for each token id."""

    is_punctuation: Tensor
    """Special tokens are punctuation too."""
    is_boundary: Tensor
    is_continuation: Tensor
    """Begins with a lowercase letter, and joins the previous token without a space."""
    is_lowercase: Tensor
    """Begins a word with a lowercase letter."""
    is_capitalized: Tensor
    is_proper: Tensor
    """Capitalized, and more frequent than its lowercase form."""
    is_frequent_word: Tensor
    """A frequent lowercase word, or the capitalized form of one."""


def _select_first(flags: Tensor, count: int) -> Tensor:
    return flags & (flags.cumsum(0) <= count)


def _find_punctuation(tokenizer: Any, token_count: int) -> tuple[Tensor, Tensor]:
    """Return whether each token id is punctuation, and whether it ends a sentence. Special tokens are both."""
    texts = tokenizer.batch_decode([[index] for index in range(token_count)])
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    special = (special | set(tokenizer.all_special_ids)) - {tokenizer.unk_token_id} | {tokenizer.eos_token_id}
    # U+FFFD stands for some of the bytes of a character, and "##" marks a continuation in WordPiece.
    is_punctuation = [not any(char.isalnum() or char == "\ufffd" for char in text) for text in texts]
    is_boundary = [
        flag and not SENTENCE_TERMINATORS.isdisjoint(text) for flag, text in zip(is_punctuation, texts, strict=True)
    ]
    is_special = torch.tensor([index in special for index in range(token_count)])
    return torch.tensor(is_punctuation) | is_special, torch.tensor(is_boundary) | is_special


def read_spelling(tokenizer: Any, token_count: int) -> Spelling:
    """Return the flags of the first `token_count` token ids."""
    is_punctuation, is_boundary = _find_punctuation(tokenizer, token_count)
    # Most decoders strip the space before the first token, so each token is decoded after another.
    anchor = int(is_punctuation.byte().argmin())
    anchor_text = tokenizer.decode([anchor])
    pairs = tokenizer.batch_decode([[anchor, index] for index in range(token_count)])
    texts = [pair.removeprefix(anchor_text) for pair in pairs]
    words, ids = [text.strip() for text in texts], {text: index for index, text in enumerate(texts)}

    def build_flags(values: Any) -> Tensor:
        return torch.tensor(list(values)) & ~is_punctuation

    is_continuation = build_flags(text[:1].islower() for text in texts)
    is_lowercase = build_flags(word[:1].islower() for word in words) & ~is_continuation
    is_capitalized = build_flags(word[:1].isupper() for word in words)
    is_common = is_capitalized & build_flags(
        ids.get(f" {word.lower()}", token_count) < ids.get(f" {word}", index) for index, word in enumerate(words)
    )
    is_long = build_flags(len(word) > 1 for word in words)
    is_frequent_word = _select_first(is_lowercase & is_long, FREQUENT_WORD_COUNT)
    is_frequent_word |= _select_first(is_common & is_long, FREQUENT_CAPITALIZED_COUNT)
    is_proper = is_capitalized & ~is_common
    return Spelling(
        is_punctuation, is_boundary, is_continuation, is_lowercase, is_capitalized, is_proper, is_frequent_word
    )
