"""The looped transformer of Lai, Bao, Quinn and Gilpin. One block is applied repeatedly to a random initial state:

    u = x + e,    x ← LN(x + step_size · (block(u) − u)),    where e embeds the system.

This module and its imports are the remote code of a saved model, so they depend only on torch and transformers.
"""

import functools
import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import ModelOutput

from linsys_hf._shared.errors import UserError
from linsys_hf.modeling.solving import DEFAULT_MAX_LOOPS, Solution, solve_systems
from linsys_hf.task.systems import PAD, SLOT, check_task

FORMAT_VERSION = 1
ROTARY_BASE = 10_000.0


class LoopedTransformerConfig(PreTrainedConfig):
    """The defaults describe the published checkpoint, GilpinLab/linsys-gf3.

    Args:
        hidden_size: Width of the state.
        num_attention_heads: Must divide the width into heads of an even size.
        intermediate_size: Width of the MLP. The default is `hidden_size`.
        vocab_size: The default is 32, or the `modulus + 5` tokens in use if that is larger.
        num_loops: Default loop count of a forward pass.
        grad_loops: Gradients flow through this many of the last loops.
        step_size: The fraction of the block's update that a loop applies.
        init_std: Standard deviation of the answer slots' initial state.
        initializer_range: Standard deviation of initial weights.
        num_unknowns: Size of the systems.
        modulus: The prime p of the field GF(p).
        provenance: A short description of the origin of the weights, for model cards and plots.
    """

    model_type = "looped_transformer"
    keys_to_ignore_at_inference = ("last_hidden_state", "hidden_states")

    hidden_size: int = 256
    num_attention_heads: int = 8
    intermediate_size: int | None = None
    vocab_size: int | None = None
    num_loops: int = 16
    grad_loops: int = 8
    step_size: float = 1.0
    init_std: float = 0.1
    initializer_range: float = 0.02
    num_unknowns: int = 8
    modulus: int = 3
    provenance: str | None = None
    tie_word_embeddings: bool = True
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: object) -> None:
        if self.intermediate_size is None:
            self.intermediate_size = self.hidden_size
        if self.vocab_size is None:
            self.vocab_size = max(32, self.padding_id + 1)
        self.check_fields()
        super().__post_init__(**kwargs)

    @property
    def slot_id(self) -> int:
        return self.modulus + SLOT

    @property
    def padding_id(self) -> int:
        return self.modulus + PAD

    def check_fields(self) -> None:
        """Raise if a field is invalid. The model calls this again, because transformers applies overrides later."""
        if self.format_version > FORMAT_VERSION:
            raise UserError(
                f"This model was saved in format {self.format_version}, and this version of linsys_hf reads up to "
                f"{FORMAT_VERSION}. Upgrade kuramoto-hf."
            )
        sizes = ("hidden_size", "num_attention_heads", "intermediate_size", "vocab_size", "num_unknowns", "modulus")
        for name in (*sizes, "num_loops", "grad_loops"):
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise UserError(f"{name} must be a positive integer, got {value!r}.")
        check_task(self.num_unknowns, self.modulus)
        if self.hidden_size % (2 * self.num_attention_heads):
            raise UserError(
                f"num_attention_heads={self.num_attention_heads} must divide hidden_size={self.hidden_size} "
                "into heads of an even size, since channels are rotated in pairs."
            )
        if (self.vocab_size or 0) <= self.padding_id:
            raise UserError(f"modulus={self.modulus} requires a vocab_size of at least {self.padding_id + 1}.")
        if not (math.isfinite(self.step_size) and 0 <= self.init_std < math.inf):
            raise UserError(f"step_size={self.step_size} must be finite, and init_std={self.init_std} finite and >= 0.")
        if not self.tie_word_embeddings:
            raise UserError("tie_word_embeddings must be True: the output head is the embedding matrix.")


def _is_tracing(tensor: Tensor) -> bool:
    """Return whether `tensor` is symbolic or wrapped, so that its values can be neither branched on nor cached."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return type(tensor) is not Tensor or tensor.is_meta or torch.func.debug_unwrap(tensor) is not tensor


def compute_rotary_table(positions: Tensor, width: int, heads: int, dtype: torch.dtype) -> Tensor:
    """Return the cosine and sine for each channel pair of q, k and v, with shape (..., tokens, 3 · width / 2, 2).

    v is rotated by zero, so that one contiguous multiplication covers the fused projection.
    The table is not a buffer, because transformers leaves a non-persistent buffer uninitialized on loading.
    """
    head_size = width // heads
    pairs = torch.arange(0, head_size, 2, device=positions.device, dtype=torch.promote_types(dtype, torch.float32))
    angles = positions[..., None] * ROTARY_BASE ** (-pairs / head_size)
    rotations = [torch.stack([part.cos(), part.sin()], dim=-1) for part in (angles, torch.zeros_like(angles))]
    return torch.cat([rotations[0]] * 2 * heads + [rotations[1]] * heads, dim=-2)


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)  # The table may be used for training later.
def _get_rotary_table(token_count: int, width: int, heads: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return compute_rotary_table(torch.arange(token_count, device=device), width, heads, dtype)


def apply_rotary_embedding(qkv: Tensor, table: Tensor) -> Tensor:
    """Rotate channels (2i, 2i + 1) as one complex number, in the table's precision."""
    pairs = qkv.to(table.dtype).unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # Inductor generates no code for complex numbers.
        (x, y), (cos, sin) = pairs.unbind(-1), table.unbind(-1)
        rotated = torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)
    else:
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(table))
    return rotated.flatten(-2).to(qkv.dtype)


class Attention(nn.Module):
    is_causal = False

    def __init__(self, config: LoopedTransformerConfig) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.c_attn = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.c_proj = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden_states: Tensor, rotary: Tensor, attention_mask: Tensor | None) -> Tensor:
        qkv = apply_rotary_embedding(self.c_attn(hidden_states), rotary)
        q, k, v = qkv.view(*qkv.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind()
        return self.c_proj(F.scaled_dot_product_attention(q, k, v, attention_mask).transpose(1, 2).flatten(2))


class LoopedBlock(GradientCheckpointingLayer):
    """A pre-norm transformer layer, with the parameter names of the published checkpoint."""

    def __init__(self, config: LoopedTransformerConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size or config.hidden_size
        self.ln_1 = nn.LayerNorm(width)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))

    def forward(self, hidden_states: Tensor, rotary: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        hidden_states = hidden_states + self.attn(self.ln_1(hidden_states), rotary, attention_mask)
        return hidden_states + self.mlp(self.ln_2(hidden_states))


@dataclass
class LoopedOutput(ModelOutput):
    """`hidden_states[k]` is the state after k loops, so `hidden_states[0]` is the initial state."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    last_hidden_state: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None


class LoopedTransformer(PreTrainedModel):
    """The model. Its subclass in `pretrained.py` adds the authors' checkpoint formats and uploading."""

    config_class = LoopedTransformerConfig
    config: LoopedTransformerConfig
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["LoopedBlock"]  # noqa: RUF012
    _tied_weights_keys = {"lm_head.weight": "wte.weight"}  # noqa: RUF012
    _keys_to_ignore_on_save = ["lm_head.weight"]  # noqa: RUF012
    _input_embed_layer = "wte"

    def __init__(self, config: LoopedTransformerConfig) -> None:
        config.check_fields()
        super().__init__(config)
        self.wte = nn.Embedding(config.vocab_size or 0, config.hidden_size)
        self.block = LoopedBlock(config)
        self.loop_ln = nn.LayerNorm(config.hidden_size, bias=False)
        self.ln_f = nn.LayerNorm(config.hidden_size)
        self.lm_head = nn.Linear(config.hidden_size, self.wte.num_embeddings, bias=False)
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        std = self.config.initializer_range
        if isinstance(module, nn.LayerNorm):
            init.constant_(module.weight, std if module is self.loop_ln else 1.0)
        elif isinstance(module, nn.Linear | nn.Embedding):
            if module is self.block.attn.c_proj or module is self.block.mlp[2]:
                std /= (2 * self.config.num_loops) ** 0.5
            init.normal_(module.weight, std=std)
        if isinstance(module, nn.LayerNorm | nn.Linear) and module.bias is not None:
            init.zeros_(module.bias)

    def loop(self, state: Tensor, embedded: Tensor, rotary: Tensor, mask: Tensor | None) -> Tensor:
        """Apply one loop. The answers are read from the fixed points of this map."""
        # This is x + block(u) − u, as u = x + e.
        target = self.block(state + embedded, rotary, attention_mask=mask) - embedded
        return self.loop_ln(target if self.config.step_size == 1 else state.lerp(target, self.config.step_size))

    def compute_logits(self, state: Tensor) -> Tensor:
        return self.lm_head(self.ln_f(state))

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        loops: int | None = None,
        initial_state: Tensor | None = None,
        generator: torch.Generator | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int = 0,
        return_dict: bool = True,
        skip_padding_check: bool = False,
    ) -> LoopedOutput | tuple[Any, ...]:
        """Run the loops, and compute logits of shape (batch, tokens, vocab_size).

        Args:
            input_ids: (batch, tokens), from `task.encode`.
            attention_mask: (batch, tokens), 0 for tokens to ignore, at any position. The default ignores padding.
            loops: How many times to apply the block; `config.num_loops` by default.
            initial_state: (batch, tokens, width). The default is noise on the answer slots and zero elsewhere.
            generator: The generator for that noise.
            labels: The answers, (batch, unknowns); or (batch, tokens), unshifted, with -100 where there is no target.
            output_hidden_states: Also return the initial state and the state after every loop.
            logits_to_keep: Compute logits only for this many of the last tokens; 0 means all.
            skip_padding_check: Declares that `input_ids` has no padding, which saves a host synchronization.
        """
        loops = self.config.num_loops if loops is None else loops
        if loops < 1:
            raise UserError(f"loops must be at least 1, got {loops}.")
        if input_ids.ndim != 2:
            raise UserError(f"input_ids must be (batch, tokens), but its shape is {tuple(input_ids.shape)}.")
        if labels is not None and logits_to_keep:
            raise UserError("logits_to_keep cannot be combined with labels.")
        embedded = self.wte(input_ids)
        mask = self._resolve_mask(input_ids, attention_mask, skip_padding_check)
        rotary = self.resolve_rotary_table(embedded, mask)
        mask = None if mask is None else mask.to(embedded.device)[:, None, None, :]
        if initial_state is None:
            initial_state = self.sample_initial_state(input_ids, generator)
        if initial_state.shape != embedded.shape:
            raise UserError(f"initial_state must be {tuple(embedded.shape)}, but is {tuple(initial_state.shape)}.")

        state = initial_state.to(embedded)
        keep_states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        states = [state] if keep_states else []
        first_with_grad = loops - self.config.grad_loops if torch.is_grad_enabled() else loops
        for index in range(loops):
            if index == first_with_grad > 0:
                # Autocast would reuse the weights that it cast under no_grad, which would then get no gradient.
                torch.clear_autocast_cache()
            with torch.no_grad() if index < first_with_grad else nullcontext():
                state = self.loop(state, embedded, rotary, mask)
            if keep_states:
                states.append(state)

        logits = self.compute_logits(state[:, -logits_to_keep:])
        loss = None if labels is None else self._compute_loss(logits, labels, input_ids)
        output = LoopedOutput(loss=loss, logits=logits, last_hidden_state=state, hidden_states=tuple(states) or None)
        return output if return_dict else output.to_tuple()

    stock_forward = forward  # Differs from `forward` once a subclass or a wrapper replaces that.

    def sample_initial_state(self, input_ids: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Return a state of shape (batch, tokens, width): noise on the answer slots, zero elsewhere."""
        slots = input_ids == self.config.slot_id
        device = input_ids.device if generator is None else generator.device
        noise = torch.randn(int(slots.sum()), self.config.hidden_size, generator=generator, device=device)
        state = torch.zeros(*slots.shape, self.config.hidden_size, dtype=self.dtype, device=slots.device)
        return state.index_put_((slots,), (self.config.init_std * noise).to(state))

    def _resolve_mask(self, input_ids: Tensor, mask: Tensor | None, skip_padding_check: bool) -> Tensor | None:
        """Return a boolean mask of shape (batch, tokens), or `None` if every token is attended to."""
        if mask is None:
            if skip_padding_check:
                return None
            mask = input_ids != self.config.padding_id
            return mask if _is_tracing(mask) or not mask.all() else None
        if mask.shape != input_ids.shape or ((mask != 0) & (mask != 1)).any() or not mask.any(-1).all():
            raise UserError(
                f"attention_mask must have shape {tuple(input_ids.shape)}, contain only 0 and 1, and have a 1 in "
                "every row. This model supports no other mask."
            )
        return mask.bool()

    def resolve_rotary_table(self, embedded: Tensor, mask: Tensor | None) -> Tensor:
        _, token_count, width = embedded.shape
        sizes = (width, self.config.num_attention_heads, embedded.dtype)
        if mask is not None:
            return compute_rotary_table(mask.to(embedded.device).cumsum(-1) - 1, *sizes)
        if _is_tracing(embedded):
            return compute_rotary_table(torch.arange(token_count, device=embedded.device), *sizes)
        return _get_rotary_table(token_count, *sizes, embedded.device)

    def _compute_loss(self, logits: Tensor, labels: Tensor, input_ids: Tensor) -> Tensor:
        if labels.shape != input_ids.shape:
            slots = input_ids == self.config.slot_id
            if labels.ndim != 2 or len(labels) != len(slots) or (slots.sum(-1) != labels.shape[1]).any():
                raise UserError(
                    f"labels must have one entry for each answer slot or for each token, {tuple(input_ids.shape)}, "
                    f"but their shape is {tuple(labels.shape)}."
                )
            logits = logits[slots.to(logits.device)]
        logits = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits, labels.flatten().to(logits.device, torch.int64))

    def solve(
        self, A: ArrayLike | str, b: ArrayLike | None = None, *, max_loops: int = DEFAULT_MAX_LOOPS, seed: int = 0
    ) -> Solution:
        """Loop until the state has converged to the correct answer, or `max_loops`. A wrong answer raises a warning.

        Args:
            A: (n, n), or a batch (..., n, n). Without `b`: the augmented matrix, or the system as text or JSON.
                Entries are reduced mod p. A singular or wrongly sized system is an error.
            b: (n,), or (..., n).
            max_loops: The loop limit.
            seed: The seed of the answer slots' initial state.
        """
        return solve_systems(self, A, b, max_loops, seed)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Raise for a missing, unexpected or mismatched tensor, where transformers would use random weights."""
        source, return_report = pretrained_model_name_or_path, kwargs.pop("output_loading_info", False)
        kwargs["ignore_mismatched_sizes"] = True  # So that they reach the report, and are named in the error below.
        model, report = super().from_pretrained(source, *args, output_loading_info=True, **kwargs)
        mismatched = [f"{key} is {tuple(old)}, not {tuple(new)}" for key, old, new in report["mismatched_keys"]]
        problems = {
            "missing": report["missing_keys"],
            "unexpected": report["unexpected_keys"],
            "mismatched": mismatched,
        }
        if not (model.wte.weight.is_meta or torch.equal(model.lm_head.weight, model.wte.weight)):
            problems["untied"] = ["lm_head.weight differs from wte.weight"]
        if details := "; ".join(f"{kind}: {', '.join(sorted(keys))}" for kind, keys in problems.items() if keys):
            raise UserError(f"The tensors of {source or 'the checkpoint'} do not match the model ({details}).")
        return (model, report) if return_report else model
