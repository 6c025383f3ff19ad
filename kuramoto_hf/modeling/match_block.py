"""A block that adds features of the similarity between the two texts of a pair to each hidden state."""

from typing import Any

import torch
from torch import Tensor

from kuramoto_hf.modeling.cache import OscillatorCache
from kuramoto_hf.modeling.lexicon import normalize_embeddings
from kuramoto_hf.modeling.masking import AttentionMask
from kuramoto_hf.modeling.projection import ScaledProjection
from kuramoto_hf.modeling.text_block import TextBlock
from kuramoto_hf.ops.matching import HEAD_COSINE_SCALES, WINDOW_COUNT, TextLayout
from kuramoto_hf.ops.reference import upcast_to_float32
from kuramoto_hf.ops.solver import Schedule
from linsys_hf._shared.errors import UserError

# A match has two channels: its cosine, and the cube of that, which only near-identical tokens activate.
CHANNEL_SCALES = 6.0, 8.0
VALUE_SIZE = 16
GATE_COUNT = len(CHANNEL_SCALES) + len(HEAD_COSINE_SCALES)
FEATURE_COUNT = len(CHANNEL_SCALES) * (1 + WINDOW_COUNT) + VALUE_SIZE
MATCH_READOUT_GAIN = 20.0


def count_match_parameters(width: int) -> int:
    return (GATE_COUNT + VALUE_SIZE) * (width + 1) + (FEATURE_COUNT + 1) * width


class MatchBlock(TextBlock):
    """The coupling has no steps, so all settings apply to the per-token block. `ops/matching.py` has its equations."""

    def __init__(self, d_model: int, device: torch.device | str | None = None, **settings: Any) -> None:
        super().__init__(d_model, device, **settings)
        factory: dict[str, Any] = {"device": device, "dtype": self.J.dtype}
        self.gates = ScaledProjection(d_model, GATE_COUNT, 0.0, **factory)
        self.values = ScaledProjection(d_model, VALUE_SIZE, 1.0, **factory)
        self.readout = ScaledProjection(FEATURE_COUNT, d_model, 0.0, MATCH_READOUT_GAIN, **factory)

    def sample_schedule(self) -> Schedule:
        return Schedule(self.steps)

    def compute_coupling_update(
        self, h: Tensor, embeddings: Tensor, schedule: Schedule, mask: AttentionMask, cache: OscillatorCache | None
    ) -> Tensor:
        if mask.is_causal or mask.past_length:
            raise UserError('coupling="match" requires bidirectional attention, without a cache.')
        mask.check_ranges()
        layout = TextLayout(embeddings, mask.first, mask.last, mask.is_key)
        u = layout.subtract_mean(normalize_embeddings(h.to(upcast_to_float32(self.J).dtype)))
        gates, key_logits = self.gates(u).split([len(CHANNEL_SCALES), len(HEAD_COSINE_SCALES)], dim=-1)
        cosines, aligned = layout.compare_texts(u, key_logits, self.values(u))
        channels = torch.cat((CHANNEL_SCALES[0] * cosines, CHANNEL_SCALES[1] * cosines**3), dim=-1)
        matches = layout.subtract_mean(channels * gates.sigmoid())
        return self.readout(torch.cat((2 * matches, layout.sum_windows(matches), aligned), dim=-1))
