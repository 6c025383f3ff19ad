"""The Kuramoto block: project the hidden state to a drive, iterate the oscillators, and project to an update."""

import math
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from kuramoto_hf.modeling.base import OscillatorBlock, disable_autocast
from kuramoto_hf.modeling.cache import OscillatorCache
from kuramoto_hf.modeling.config import TEXT_COUPLINGS, BlockSettings
from kuramoto_hf.modeling.coupling import COUPLED_INIT_RANGE, TokenCoupling
from kuramoto_hf.modeling.masking import AttentionMask
from kuramoto_hf.modeling.projection import INIT_RANGE, Projection, compute_unit_gain
from kuramoto_hf.ops.dispatch import BlockWeights, Gains, is_eager, is_exporting, run_kernel
from kuramoto_hf.ops.loop import is_loop_compiled
from kuramoto_hf.ops.reference import (
    StepWeights,
    add_update,
    compute_features,
    normalize_hidden_states,
    normalize_oscillators,
    prepare_step_weights,
    upcast_to_float32,
)
from kuramoto_hf.ops.solver import OscillatorSystem, Schedule, add_drive_noise
from linsys_hf._shared.errors import UserError

SETTING_NAMES = tuple(field.name for field in fields(BlockSettings))
MAX_PARAMETER_COUNT = 1 << 29

# The initial norm of a drive under free dynamics. It is smaller with coupled tokens, so that a token can follow others.
INIT_DRIVE_NORM, INIT_COUPLED_DRIVE_NORM = 4.0, 1.0
# J, Jq and Om are stored divided by this factor, so that they learn as fast as the projections.
COUPLING_GAIN = 5.0
# Elements of hidden and oscillator states in one chunk of tokens. They fit a CPU's cache, and bound a GPU's memory.
CPU_CHUNK_ELEMENTS, GPU_CHUNK_ELEMENTS = 1 << 21, 1 << 26


def _record_settings(block: nn.Module, state: object, prefix: str, metadata: dict[str, Any]) -> None:
    metadata["settings"] = {name: getattr(block, name) for name in SETTING_NAMES}


class KuramotoBlock(OscillatorBlock):
    """A residual block in which each token drives H coupled oscillators. It is exactly the identity until trained.

    `d_model` is the width of the hidden state. The other arguments are the fields of `BlockSettings`, in its order.
    """

    H: int
    N: int
    groups: int
    dt: float
    frustrated: bool
    dynamics: str
    coupling: str | None
    drive_length: float | None
    coupling_cap: float | None
    gain: float

    def __init__(self, d_model: int, *args: Any, device: torch.device | str | None = None, **settings: Any) -> None:
        super().__init__(d_model)
        vars(self).update(BlockSettings(*args, **settings).resolve_defaults())
        if self.coupling in TEXT_COUPLINGS:
            raise UserError(
                f'coupling="{self.coupling}" reads the input embeddings of a model, so it requires inject_kuramoto.'
            )
        H, N = self.H, self.N
        if (count := (2 * H * N + self.groups) * d_model + self.couple_tokens * (H * N) ** 2) > MAX_PARAMETER_COUNT:
            raise UserError(
                f"H={H}, N={N} and d_model={d_model} require {count:,} parameters; at most {MAX_PARAMETER_COUNT:,} "
                "are supported."
            )
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        # With coupled tokens, the coupling within a token starts weaker than the coupling between tokens.
        init_scale = (0.3 if self.couple_tokens else 1.0) / (COUPLING_GAIN if self.dynamics == "free" else 1.0)
        self.cond = Projection(d_model, H * N, self._get_init_range(), **factory)
        self.x0 = None if self.dynamics == "free" else nn.Parameter(torch.randn(H, N, **factory))
        self.J = nn.Parameter(torch.randn(H, H, **factory) * H**-0.5 * init_scale)
        self.Jq = nn.Parameter(torch.zeros(H, H, **factory)) if self.frustrated else None
        self.Om = nn.Parameter(torch.randn(H, N, N, **factory) * 0.1 * init_scale)
        self.M = nn.Parameter(torch.randn(self.groups, H, **factory) * H**-0.5)
        self.out = Projection(H * N + self.groups, d_model, 0.0, **factory)
        self.tokens = TokenCoupling(d_model, H * N, **factory) if self.couple_tokens else None
        self.unit_step_gains = self._compute_unit_step_gains()
        self.register_state_dict_post_hook(_record_settings)

    def _get_init_range(self) -> float:
        """Return the initialization range of `cond`. With a fixed drive norm, it only sets how fast a drive rotates."""
        free = COUPLED_INIT_RANGE if self.couple_tokens else INIT_RANGE
        return {"free": free, "stable": 0.5, "original": self.d_model**-0.5}[self.dynamics]

    @property
    def gains(self) -> Gains:
        drive, coupling, amplitude, update = self.unit_step_gains
        return Gains(self.dt * drive, self.dt * coupling, amplitude, update)

    def _compute_unit_step_gains(self) -> Gains:
        if self.dynamics != "free":
            return Gains(1.0, 1.0, 1.0, self.gain * (32 / self.H if self.dynamics == "stable" else 1) ** 0.5)
        # The features have unit scale, and an optimizer step changes the update equally for every H.
        norm, root = INIT_COUPLED_DRIVE_NORM if self.couple_tokens else INIT_DRIVE_NORM, self.N**0.5
        drive = norm / root * compute_unit_gain(self.d_model, self._get_init_range())
        return Gains(drive, COUPLING_GAIN, root / 5, self.gain / (self.H * self.N))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in ("d_model", *SETTING_NAMES))

    def get_coupling_weights(self) -> list[Tensor]:
        """Return the parameters that couple oscillators to each other, within a token or between tokens."""
        weights = self.J, self.Jq, None if self.tokens is None else self.tokens.V
        return [weight for weight in weights if weight is not None]

    def get_weights(self) -> BlockWeights:
        cond, out = self.cond, self.out
        return BlockWeights(cond.weight, cond.bias, self.J, self.Om, self.M, out.weight, out.bias)

    def compute_step_weights(self) -> StepWeights:
        J, Om = upcast_to_float32(self.J), upcast_to_float32(self.Om)
        Jq = None if self.Jq is None else upcast_to_float32(self.Jq)
        cap = None if self.coupling_cap is None else self.dt * self.coupling_cap
        return prepare_step_weights(J, Jq, Om, self.gains.coupling, cap)

    def build_system(
        self, h: Tensor, mask: AttentionMask | None = None, cache: OscillatorCache | None = None
    ) -> tuple[OscillatorSystem, Tensor | None, dict[str, Tensor]]:
        """Return the oscillators that `h` drives, the scale of each token, and the coupling's tensors to cache."""
        tokens = h.reshape(-1, self.d_model).to(upcast_to_float32(self.J).dtype)
        u, scale = (tokens, None) if self.dynamics == "original" else normalize_hidden_states(tokens)
        c = self.cond(u, tokens_last=True).view(self.H, self.N, -1)
        if self.drive_length is None:
            drive = c * self.gains.drive
        else:
            drive = normalize_oscillators(c) * (self.dt * self.drive_length)
        start = normalize_oscillators(c if self.x0 is None else upcast_to_float32(self.x0)[..., None])
        interaction, cached = None, {}
        if self.tokens is not None:
            interaction, cached = self.tokens(u.view(h.shape), mask, self.dt, {} if cache is None else cache.get_past())
        is_tangent = self.dynamics == "original"
        system = OscillatorSystem(self.compute_step_weights(), drive, start, self.dt, is_tangent, interaction)
        return system, scale, cached

    def compute_output(
        self, h: Tensor, schedule: Schedule, mask: AttentionMask | None, cache: OscillatorCache | None
    ) -> Tensor:
        if h.numel() == 0:
            return h
        if self._supports_kernels(schedule):
            output = run_kernel(h, self.get_weights(), self.gains, schedule.steps)
            if output is not None:
                return output
        # The projections follow a bfloat16 autocast. In float16 they could overflow on large hidden states.
        with disable_autocast(h.device, except_dtype=torch.bfloat16):
            is_chunked = self.tokens is None and is_eager()
            if not is_chunked or h.numel() <= (chunk_size := self._compute_chunk_size(h)) * self.d_model:
                return self._run_reference(h, schedule, mask, cache)
            chunks = h.reshape(-1, self.d_model).split(chunk_size)
            return torch.cat([self._run_reference(chunk, schedule, None, None) for chunk in chunks]).view(h.shape)

    def _supports_kernels(self, schedule: Schedule) -> bool:
        """Return whether this call computes `compute_default_block`."""
        return (
            self.dynamics == "free"
            and self.tokens is None
            and not (self.frustrated or self.drive_length or self.coupling_cap)
            and not 0 < self.grad_steps < schedule.steps
            and schedule.starts == 1
            and not schedule.tolerance
        )

    def _compute_chunk_size(self, h: Tensor) -> int:
        """Return the token count of equal chunks, as a multiple of the vector register size."""
        token_count, max_elements = h.numel() // self.d_model, CPU_CHUNK_ELEMENTS if h.is_cpu else GPU_CHUNK_ELEMENTS
        chunk_count = math.ceil(token_count * (self.d_model + self.H * self.N) / max_elements)
        return 16 * math.ceil(token_count / chunk_count / 16)

    def _run_reference(
        self, h: Tensor, schedule: Schedule, mask: AttentionMask | None, cache: OscillatorCache | None
    ) -> Tensor:
        system, scale, cached = self.build_system(h, mask, cache)
        past = {} if cache is None else cache.get_past()
        if schedule.noise:
            with disable_autocast(h.device):
                system = system._replace(drive=add_drive_noise(system.drive, schedule.noise))

        def solve(M: Tensor) -> Tensor:
            with disable_autocast(h.device):
                x, z, trajectories, energies = system.solve(
                    schedule, self.grad_steps, past.get("trajectories"), past.get("energies"), record=cache is not None
                )
                if cache is not None:
                    recorded = {"trajectories": trajectories, "energies": energies}.items()
                    states = {name: each.unflatten(0, h.shape[:2]) for name, each in recorded if each is not None}
                    cache.append(cached | states)
                return compute_features(z * self.gains.amplitude if self.dynamics == "free" else x, M, x)

        if cache is None and self._should_checkpoint_activations(system.drive, schedule):
            features = checkpoint(solve, upcast_to_float32(self.M), use_reentrant=False, preserve_rng_state=False)
        else:
            features = solve(upcast_to_float32(self.M))
        if scale is None:
            return add_update(h, self.out(features) * self.gains.update)
        return add_update(h, self.out(features, scale * self.gains.update))

    def _should_checkpoint_activations(self, drive: Tensor, schedule: Schedule) -> bool:
        """Return whether the states of all steps are larger than `h`, so that the backward pass recomputes them."""
        if not torch.is_grad_enabled() or self.grad_steps or is_exporting() or is_loop_compiled(schedule.steps):
            return False
        if schedule.steps * self.H * self.N <= self.d_model:
            return False
        # The transforms of torch.func do not support checkpointing.
        return torch.compiler.is_compiling() or torch.func.debug_unwrap(drive) is drive
