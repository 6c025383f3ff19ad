"""The flags that configure the blocks."""

# ruff: noqa: RUF009 (`declare_flag` returns a dataclass field)
from dataclasses import asdict, dataclass
from typing import Any

from linsys_hf._shared.flags import declare_flag


@dataclass
class BlockArguments:
    """Unset fields take the defaults of `inject_kuramoto`."""

    _argument_group_name = "blocks"

    couple_tokens: bool = declare_flag(
        False, "Couple oscillators across tokens, so that more steps solve deeper inputs."
    )
    coupling: str | None = declare_flag(
        None, "entity (the default for text models), attention, or match for pairs of texts."
    )
    layers: list[str] | None = declare_flag(None, "The layers that get a block: 2 5, -1, 2:5, all, or module paths.")
    stack: str | None = declare_flag(None, "The layer list that the indices refer to, for a model with several.")
    modules_to_save: list[str] | None = declare_flag(None, "Modules of the base model to train and save as well.")
    H: int | None = declare_flag(None, "Oscillators per block.")
    N: int | None = declare_flag(None, "Dimensions per oscillator.")
    groups: int | None = declare_flag(None, "Groups of oscillators whose order parameters are read out.")
    steps: int | None = declare_flag(None, "The number of settling steps.", "--settle_steps")
    dt: float | None = declare_flag(None, "The step size.")
    frustrated: bool | None = declare_flag(None, "Learn a phase lag in the coupling.")
    grad_steps: int | None = declare_flag(None, "Backpropagate through only this many last steps; 0 means all.")
    dynamics: str | None = declare_flag(None, "free, stable or original.")
    drive_length: float | None = declare_flag(None, "Normalize every oscillator's drive to this norm.")
    coupling_cap: float | None = declare_flag(None, "The maximum norm of the coupling within a token.")
    drive_noise: float | None = declare_flag(None, "The scale of the noise on coupled tokens' drives in training.")
    gain: float | None = declare_flag(None, "Scales each block's update, as lora_alpha does.")

    def get_settings(self) -> dict[str, Any]:
        """Return the fields that are set, as keyword arguments of `inject_kuramoto`."""
        settings = asdict(self) | {"couple_tokens": self.couple_tokens or None}
        return {name: value for name, value in settings.items() if value is not None}
