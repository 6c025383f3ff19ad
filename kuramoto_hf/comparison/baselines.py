"""The baselines: LoRA with as many parameters as the blocks, and ablations that each lack one part of the blocks."""

from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from kuramoto_hf.modeling.block import KuramotoBlock
from kuramoto_hf.modeling.hooks import get_adapter_layers, iter_blocks
from kuramoto_hf.modeling.projection import INIT_RANGE, Projection, compute_unit_gain
from kuramoto_hf.ops.reference import normalize_hidden_states
from kuramoto_hf.training.job import Job
from kuramoto_hf.tuner.runtime_checks import add_runtime_checks, remove_runtime_checks


def count_block_parameters(model: PeftModel) -> int:
    return sum(parameter.numel() for _, _, block in iter_blocks(model) for parameter in block.parameters())


def _find_lora_targets(base: PreTrainedModel, modules_to_save: list[str]) -> dict[str, int]:
    """Return the backbone's linear layers, or else its convolutions, each with its LoRA parameters per unit of rank."""
    prefixes = tuple(f"{name}." for name in modules_to_save)
    modules = {
        path: module
        for path, module in base.named_modules()
        if module is not base.get_output_embeddings() and not f"{path}.".startswith(prefixes)
    }
    targets = {path: module for path, module in modules.items() if isinstance(module, nn.Linear | Conv1D)}
    targets = targets or {path: m for path, m in modules.items() if isinstance(m, nn.Conv2d) and m.groups == 1}
    return {path: len(module.weight) + module.weight[0].numel() for path, module in targets.items()}


def add_lora(
    base: PreTrainedModel, parameter_count: int, modules_to_save: list[str], rank: int | None = None
) -> PeftModel:
    """Add LoRA to all linear layers, with about `parameter_count` parameters unless `rank` is set."""
    costs = _find_lora_targets(base, modules_to_save)
    ranks = dict.fromkeys(costs, rank or parameter_count // sum(costs.values()))
    # A uniform rank could miss the count by up to a half, so the last layers get one more.
    remainder = 0 if rank else parameter_count % sum(costs.values())
    for path in reversed(costs):
        if remainder >= costs[path] / 2:
            ranks[path] += 1
            remainder -= costs[path]
    ranks = {path: value for path, value in ranks.items() if value}
    config = LoraConfig(
        target_modules=list(ranks),
        rank_pattern=ranks,
        alpha_pattern={path: 2 * value for path, value in ranks.items()},
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in base.modules()),
        modules_to_save=modules_to_save or None,
    )
    return get_peft_model(base, config)


def load_lora_model(job: Job, rank: int | None = None) -> PeftModel:
    """Load LoRA with the initial head of `job`'s blocks, and with as many parameters unless `rank` is set."""
    model = job.load_model()
    parameter_count, modules_to_save = count_block_parameters(model), model.active_peft_config.modules_to_save
    del model
    return add_lora(job.load_base(), parameter_count, list(modules_to_save or ()), rank)


class Bottleneck(nn.Module):
    """An MLP adapter with a block's parameter count, and the block's scaling of its input, weights and update."""

    def __init__(self, block: KuramotoBlock) -> None:
        super().__init__()
        self.d_model, self.couple_tokens = block.d_model, False
        parameter_count = sum(parameter.numel() for parameter in block.parameters())
        width = max(1, round(parameter_count / (2 * self.d_model + 1) - 0.5))
        self.down, self.up = Projection(self.d_model, width, INIT_RANGE), Projection(width, self.d_model, 0.0)
        self.gain = block.gain / width

    def forward(self, h: Tensor) -> Tensor:
        inputs, scale = normalize_hidden_states(h.flatten(0, -2).float())
        features = F.gelu(self.down(inputs) * compute_unit_gain(self.d_model, INIT_RANGE))
        return h + self.up(features, scale * self.gain).view(h.shape).to(h.dtype)


def _replace_with_bottlenecks(model: PeftModel) -> None:
    layers = {layer.path: layer for layer in get_adapter_layers(model)}
    base = model.get_base_model()
    remove_runtime_checks(base, model.active_adapter)
    for path, name, block in list(iter_blocks(model)):
        layers[path].blocks[name] = Bottleneck(block).to(next(block.parameters()).device)
    add_runtime_checks(base, model.active_adapter)


def _remove_coupling(model: PeftModel) -> None:
    for *_, block in iter_blocks(model):
        for weight in block.get_coupling_weights():
            weight.requires_grad_(False).zero_()


def _disable_blocks(model: PeftModel) -> None:
    for layer in get_adapter_layers(model):
        layer.enable_adapters(False)  # type: ignore[operator]


# Each changes a model with blocks in place.
ABLATIONS = {"mlp": _replace_with_bottlenecks, "no_coupling": _remove_coupling, "head_only": _disable_blocks}
