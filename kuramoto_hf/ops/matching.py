"""The equations of match coupling, which compares each token with the other text of a pair, in linear memory.

    m_t = max(0, max_s cos(u_t, u_s))                        over the tokens s of other texts that t attends to
    a_tj = Σ_s softmax_s(b_sj + β_j·cos(u_t, u_s))·v_sj      over the same tokens, for each head j
    w_tk = Σ_r K_k(r − t)·m_r                                over the nearby tokens r of its own text

Each kernel K decays exponentially, and covers one side of the token.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from kuramoto_hf.ops.dispatch import is_exporting
from kuramoto_hf.ops.graph import MASKED_LOGIT, MIN_WEIGHT, gather_tokens, map_query_chunks

# In tokens. There is one kernel for each decay length and side.
DECAY_LENGTHS, WINDOW_RADIUS = (1.0, 3.0, 8.0, 20.0), 64
WINDOW_COUNT = 2 * len(DECAY_LENGTHS)
# β of each head. With β = 0 the weights do not depend on the query; a larger β favors keys that are similar to it.
HEAD_COSINE_SCALES = 0.0, 0.0, 5.0, 10.0
# With more tokens, the backward pass recomputes the weights between them.
MAX_STORED_TOKENS = 512


class TextLayout:
    """The text that each token belongs to, and the tokens that it attends to.

    A text ends with a separator, which is any token equal to the last one of its row, such as `[SEP]` or `</s>`.

    Args:
        embeddings: The input embeddings, `(batch, tokens, size)`.
        first, last: The range of visible tokens, `(batch or 1, tokens or 1)`.
        is_key: False for padding, `(batch or 1, tokens)`.
    """

    def __init__(self, embeddings: Tensor, first: Tensor, last: Tensor, is_key: Tensor) -> None:
        shape = embeddings.shape[:2]
        self.first, self.last, self.is_key = first.expand(shape), last.expand(shape), is_key.expand(shape)
        self.positions = torch.arange(shape[1], device=embeddings.device)
        separator = gather_tokens(embeddings, (self.positions * self.is_key).amax(1, keepdim=True))
        is_separator = (embeddings == separator).all(-1).long()
        self.text_ids = is_separator.cumsum(1) - is_separator

    def subtract_mean(self, values: Tensor) -> Tensor:
        """Center `values`, `(batch, tokens, size)`, on their mean over the tokens that each token attends to."""

        def sum_visible(values: Tensor) -> Tensor:
            sums = F.pad(values.where(self.is_key[..., None], 0).cumsum(1), (0, 0, 1, 0))
            return gather_tokens(sums, self.last + 1) - gather_tokens(sums, self.first)

        return values - sum_visible(values) / sum_visible(torch.ones_like(values[..., :1])).clamp_min(1)

    def compare_texts(self, u: Tensor, key_logits: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return m, `(batch, tokens, 1)`, and a in the shape of `values`. Both are zero without another text.

        `key_logits` is b, `(batch, tokens, heads)`, and `values` is v, `(batch, tokens, heads·size)`.
        """
        keys, cosine_scales = F.normalize(u, dim=-1), u.new_tensor(HEAD_COSINE_SCALES)[:, None, None]
        key_logits = key_logits.transpose(1, 2)[:, :, None]
        values = values.unflatten(-1, (len(HEAD_COSINE_SCALES), -1)).transpose(1, 2)

        def compare_chunk(queries: Tensor, text_ids: Tensor, first: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
            is_visible = (first[..., None] <= self.positions) & (self.positions <= last[..., None])
            is_candidate = is_visible & self.is_key[:, None] & (text_ids[..., None] != self.text_ids[:, None])
            cosines = (queries @ keys.transpose(1, 2)).where(is_candidate, 0)
            offsets = torch.zeros_like(cosines).where(is_candidate, MASKED_LOGIT)
            weights = torch.addcmul(key_logits + offsets[:, None], cosine_scales, cosines[:, None]).softmax(-1)
            aligned = (weights @ values).transpose(1, 2).flatten(2) * is_candidate.any(-1, keepdim=True)
            return cosines.max(-1, keepdim=True)[0], aligned

        inputs = keys, self.text_ids, self.first, self.last
        if is_exporting() or u.shape[1] <= MAX_STORED_TOKENS:  # An exported graph must have one form for every length.
            return compare_chunk(*inputs)
        matches, aligned = map_query_chunks(compare_chunk, inputs, use_checkpoint=torch.is_grad_enabled())
        return matches, aligned

    def sum_windows(self, values: Tensor) -> Tensor:
        """Return w for each channel of `values`, from `(batch, tokens, size)` to `(batch, tokens, kernels·size)`."""
        offsets = torch.arange(-WINDOW_RADIUS, WINDOW_RADIUS + 1, device=values.device)
        lengths = values.new_tensor(DECAY_LENGTHS)[:, None, None]
        sides = torch.stack((offsets < 0, offsets > 0))
        kernels = (((1 - offsets.abs()) / lengths).exp() * lengths.rsqrt() * sides).flatten(0, 1)
        kernels = kernels.where(kernels > MIN_WEIGHT, 0)
        neighbors = self.positions[:, None] + offsets
        indices = neighbors.clamp(0, values.shape[1] - 1)
        is_visible = (self.first[..., None] <= neighbors) & (neighbors <= self.last[..., None])
        is_included = is_visible & self.is_key[:, indices] & (self.text_ids[:, indices] == self.text_ids[..., None])
        return ((values.transpose(1, 2)[:, :, indices] * is_included[:, None]) @ kernels.T).movedim(1, -1).flatten(2)
