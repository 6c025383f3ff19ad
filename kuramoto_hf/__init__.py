"""Kuramoto oscillator blocks for any transformers model. Importing this package registers them with PEFT."""

from kuramoto_hf.analysis.tracing import trace
from kuramoto_hf.modeling.block import KuramotoBlock
from kuramoto_hf.modeling.schedule import set_step_sampling, settle_steps
from kuramoto_hf.ops.backends import register_backends
from kuramoto_hf.tuner import patches
from kuramoto_hf.tuner.calibration import calibrate_kuramoto
from kuramoto_hf.tuner.config import KuramotoConfig
from kuramoto_hf.tuner.export import export_model
from kuramoto_hf.tuner.inject import attach_state_dicts, inject_kuramoto
from kuramoto_hf.tuner.layer_discovery import list_stacks
from kuramoto_hf.tuner.loading import load_kuramoto

__all__ = [
    "KuramotoBlock",
    "KuramotoConfig",
    "attach_state_dicts",
    "calibrate_kuramoto",
    "export_model",
    "inject_kuramoto",
    "list_stacks",
    "load_kuramoto",
    "set_step_sampling",
    "settle_steps",
    "trace",
]

register_backends()
patches.install()
