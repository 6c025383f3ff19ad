"""The settings of a block, which the PEFT config, the saved format and the command all share."""

import math
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from linsys_hf._shared.errors import UserError

MAX_COUNTS = {
    "d_model": 1 << 17,
    "H": 8192,
    "N": 64,
    "groups": 8192,
    "steps": 10_000,
    "grad_steps": 10_000,
    "starts": 256,
}
COUPLING_HEAD_COUNT = 4

# The default of each omitted setting.
DEFAULTS_BY_DYNAMICS: dict[str, dict[str, Any]] = {
    "free": {"H": 16, "groups": 2, "steps": 2, "dt": 1.0, "grad_steps": 0},
    "stable": {
        "H": 256,
        "groups": 32,
        "steps": 4,
        "dt": 0.5,
        "grad_steps": 0,
        "drive_length": 16.0,
        "coupling_cap": 5.0,
    },
    "original": {"H": 256, "groups": 32, "steps": 4, "dt": 0.5, "grad_steps": 0},
}
DEFAULTS_BY_COUPLING: dict[str, dict[str, Any]] = {
    "entity": {"steps": 16, "drive_noise": 0.5},
    "attention": {"H": 32, "steps": 16, "grad_steps": 8, "drive_noise": 0.6},
    "match": {},
}
# The couplings that read input embeddings, with the settings that describe the coupling and not the per-token blocks.
TEXT_COUPLINGS = {
    "entity": ("couple_tokens", "coupling", "steps", "grad_steps", "drive_noise"),
    "match": ("couple_tokens", "coupling"),
}


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= MAX_COUNTS[name]:
        raise UserError(f"{name} must be an integer from {minimum} to {MAX_COUNTS[name]:,}, not {value!r}.")


@dataclass
class BlockSettings:
    """The hyperparameters of a block. `None` selects a default for the dynamics and, on injection, for the model.

    Args:
        H: The number of oscillators.
        N: The dimension of each oscillator, which is a unit vector.
        groups: The number of learned order parameters, which are read out together with the oscillators.
        steps: The number of integration steps.
        dt: The step size.
        frustrated: Add a coupling to the oscillators rotated by 90°, which learns a phase offset for each pair.
        grad_steps: Backpropagate through only this many final steps; 0 means all.
        dynamics: "free" does not constrain the drive or the coupling, and reads out amplitudes as well as phases.
            "stable" fixes the drive norm and caps the coupling, so it converges for any weights. "original" is the
            unbounded form, on the unnormalized hidden state.
        drive_length: Normalize the drive of each oscillator to this norm.
        coupling_cap: The maximum total norm of an oscillator's coupling within its token and of its rotation.
        gain: Scales the block's update, as `lora_alpha` does.
        couple_tokens: Also couple each token's oscillators to those of the tokens that it attends to.
        drive_noise: Scale each coupled token's drive by a log-normal factor during training, with this standard
            deviation in the logarithm. It reduces the error that accumulates over long chains.
        coupling: How tokens are coupled. "entity" joins the mentions of a name, and the names of a sentence, in the
            last of the blocks; it is the default on injection into a text model. "attention" joins similar hidden
            states in every block; it is the default for other models and for a standalone block. "match" compares
            each token with the other text of a pair, such as a question, in every block of an encoder.
    """

    H: int | None = None
    N: int = 4
    groups: int | None = None
    steps: int | None = None
    dt: float | None = None
    frustrated: bool = False
    grad_steps: int | None = None
    dynamics: str | None = None
    drive_length: float | None = None
    coupling_cap: float | None = None
    gain: float | None = None
    couple_tokens: bool = False
    drive_noise: float | None = None
    coupling: str | None = None

    def __post_init__(self) -> None:
        """Raise for the first invalid setting."""
        for name, minimum in (("H", 1), ("groups", 1), ("steps", 1), ("grad_steps", 0)):
            if (value := getattr(self, name)) is not None:
                check_count(name, value, minimum)
        check_count("N", self.N, minimum=2)
        if self.N % 2:
            raise UserError(f"N must be even, since components rotate in pairs, not {self.N}.")
        for name in ("dt", "drive_length", "coupling_cap", "gain"):
            value = getattr(self, name)
            if value is not None and (
                isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf
            ):
                raise UserError(f"{name} must be a positive number, not {value!r}.")
        if self.drive_noise is not None and not (self.couple_tokens and 0 <= self.drive_noise <= 5):
            raise UserError(f"drive_noise must be from 0 to 5 and requires couple_tokens, not {self.drive_noise}.")
        for name in ("frustrated", "couple_tokens"):
            if not isinstance(value := getattr(self, name), bool):
                raise UserError(f"{name} must be True or False, not {value!r}.")
        if self.dynamics not in (None, *DEFAULTS_BY_DYNAMICS):
            raise UserError(
                f"dynamics must be one of {', '.join(map(repr, DEFAULTS_BY_DYNAMICS))}, not {self.dynamics!r}."
            )
        if self.coupling is not None and not (self.couple_tokens and self.coupling in DEFAULTS_BY_COUPLING):
            raise UserError(
                f"coupling must be one of {', '.join(map(repr, DEFAULTS_BY_COUPLING))} and requires couple_tokens, "
                f"not {self.coupling!r}."
            )
        if self.coupling == "match" and self.drive_noise is not None:
            raise UserError('drive_noise is not supported with coupling="match".')
        if self.coupling == "attention" and (self.H or COUPLING_HEAD_COUNT) * self.N % COUPLING_HEAD_COUNT:
            raise UserError(
                f"H must make H·N a multiple of {COUPLING_HEAD_COUNT} with couple_tokens, not {self.H}·{self.N}."
            )

    def resolve_defaults(self) -> dict[str, Any]:
        """Return every setting by name, with the default for each that is `None`."""
        values = {field.name: getattr(self, field.name) for field in fields(BlockSettings)}
        dynamics = self.dynamics or ("free" if self.couple_tokens else "stable")
        coupling = self.coupling or ("attention" if self.couple_tokens else None)
        defaults = {
            "coupling": coupling,
            "dynamics": dynamics,
            "gain": 1.0,
            **DEFAULTS_BY_DYNAMICS[dynamics],
            **(DEFAULTS_BY_COUPLING[coupling] if coupling else {}),
        }
        resolved: dict[str, Any] = {
            name: defaults.get(name) if value is None else value for name, value in values.items()
        }
        BlockSettings(**resolved)  # Validates the settings against the defaults of the others.
        return resolved


def get_per_token_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of the per-token blocks of an adapter with one of `TEXT_COUPLINGS`."""
    return {name: value for name, value in settings.items() if name not in TEXT_COUPLINGS[settings["coupling"]]}


def migrate_v1_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the current settings for a block stored in version 1 of the format."""
    return BlockSettings(**stored).resolve_defaults()
