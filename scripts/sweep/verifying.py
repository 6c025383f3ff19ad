"""The checks that a model type must pass to count as verified."""

import copy
import inspect
import tempfile
from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_leaves

from kuramoto_hf import inject_kuramoto, load_kuramoto, trace
from kuramoto_hf.modeling.entity_block import EntityBlock
from kuramoto_hf.modeling.hooks import iter_blocks
from kuramoto_hf.tuner.compat import list_auto_classes
from kuramoto_hf.tuner.export import export_model


class VerificationError(AssertionError):
    """The model ran without an error, but a check failed."""


def compute_outputs(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """Concatenate all floating-point outputs. The call is seeded, since some models sample masks or noise."""
    torch.manual_seed(0)
    leaves = [leaf for leaf in tree_leaves(model(**inputs)) if torch.is_tensor(leaf) and leaf.is_floating_point()]
    return torch.cat([leaf.nan_to_num(0, 0, 0).flatten().float() for leaf in leaves])


def require(condition: object, failure: str) -> None:
    if not condition:
        raise VerificationError(failure)


def verify(base: Any, inputs: dict[str, Any], layers: Any = "all", **settings: Any) -> Any:
    """Check identity at initialization, the effect and gradients of non-zero blocks, and an exact reload."""
    # Frozen first, because torch selects matrix kernels by `requires_grad`, which alone changes Mamba's last bit.
    base.requires_grad_(False)
    # A pretrained base is loaded again by its name.
    base_copy = None if base.name_or_path else copy.deepcopy(base)
    with torch.no_grad():
        before = compute_outputs(base, inputs)
        model = inject_kuramoto(base, layers, H=4, groups=2, gain=16, **settings).eval()
        require(torch.equal(compute_outputs(model, inputs), before), "the outputs changed on injection")
        for *_, block in iter_blocks(model):
            block.out.weight.normal_(std=0.1)
        after = compute_outputs(model, inputs)
    require(after.shape != before.shape or not torch.equal(after, before), "the blocks have no effect")

    differentiable_outputs = compute_outputs(model, inputs)
    if not differentiable_outputs.requires_grad:
        base.training = True  # In training, the runtime check must raise.
        compute_outputs(model, inputs)
    require(differentiable_outputs.requires_grad, "no gradient reaches any block")
    (differentiable_outputs * torch.randn_like(differentiable_outputs)).sum().backward()
    for path, _, block in iter_blocks(model):
        require(all(p.grad is not None and p.grad.any() for p in block.parameters()), f"no gradient reaches {path}")

    with tempfile.TemporaryDirectory() as directory, torch.no_grad():
        model.save_pretrained(directory)
        require(torch.equal(compute_outputs(load_kuramoto(directory, base_copy), inputs), after), "the reload differs")
    return model


@torch.no_grad()
def verify_export(model: Any, inputs: dict[str, Any]) -> None:
    """Check that a standalone export of `model`, which `verify` returned, has the same outputs."""
    with tempfile.TemporaryDirectory() as directory:
        export_model(model, directory)
        auto_class = getattr(transformers, list_auto_classes(model.get_base_model())[0])
        exported = auto_class.from_pretrained(directory, trust_remote_code=True).requires_grad_(False)
        actual, expected = compute_outputs(exported, inputs), compute_outputs(model, inputs)
    require(torch.allclose(actual, expected, rtol=1e-4, atol=1e-4), "the export differs")


def _check_coupling_mask(model: Any, inputs: dict[str, Any]) -> None:
    """Check the coupling against the tokens on which the layer's output depends. Entity coupling uses a subset."""
    [(path, _, block)] = iter_blocks(model)
    layer, captured = model.get_base_model().get_submodule(path), []

    def capture_input(_: Any, args: Any, kwargs: Any) -> Any:
        captured.append((args[0] if args else kwargs["hidden_states"]).detach().requires_grad_())
        return ((captured[-1], *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": captured[-1]})

    with (
        layer.register_forward_pre_hook(capture_input, with_kwargs=True),
        layer.kuramoto.blocks["default"].register_forward_pre_hook(lambda _, args: captured.append(args[0])),
    ):
        compute_outputs(model, inputs)
    before, after = captured[:2]
    require(after.requires_grad, "the model runs the layer without gradients")
    torch.manual_seed(0)
    coupling = trace(model, inputs)[0].coupling
    require(coupling is not None and before.shape == after.shape, "the layer changes the shape of its tokens")
    if block.coupling == "entity":
        coupling = coupling[:, ::2]  # type: ignore[index]  # In a decoder, later tokens read a mention's sentence.
    for token in {min(2, after.shape[1] - 1), after.shape[1] // 2, after.shape[1] - 1}:
        [gradient] = torch.autograd.grad(after[0, token], before, torch.randn_like(after[0, token]), retain_graph=True)
        actual, expected = (coupling[0, :, token] > 0).any(0), gradient[0].any(-1)  # type: ignore[index]
        require(not (actual & ~expected).any(), "the block attends to more tokens than its layer")
        is_complete = actual.any() if block.coupling == "entity" else not (expected & ~actual).any()
        require(is_complete, "the block attends to fewer tokens than its layer")


def _is_cache_consistent(model: Any, inputs: dict[str, Any]) -> bool:
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True}
    cached, uncached = (model.generate(**inputs, **options, output_logits=True, use_cache=use) for use in (True, False))
    return torch.allclose(torch.stack(cached.logits), torch.stack(uncached.logits), atol=1e-3)


def verify_coupled(base: Any, inputs: dict[str, Any]) -> None:
    """Check that a coupled block follows its layer's attention mask, and that cached generation equals uncached."""
    # A layer that is initialized as the identity would appear to attend to no other token.
    for weight in base.parameters():
        if weight.ndim == 2 and not weight.any():
            weight.data.normal_(std=0.1)
    variants = [inputs]
    if inputs.keys() == {"input_ids"} and "attention_mask" in inspect.signature(base.forward).parameters:
        variants.append(inputs | {"attention_mask": (torch.arange(inputs["input_ids"].shape[1]) > 0).long()[None]})
    try:
        can_generate = base.can_generate() and _is_cache_consistent(base, variants[-1])
    except Exception:  # The reduced base model itself cannot generate.
        can_generate = False
    model = inject_kuramoto(base, couple_tokens=True, H=4, steps=3, gain=16).eval()
    for *_, block in iter_blocks(model):
        block.out.weight.data.normal_(std=0.1)
        if isinstance(block, EntityBlock):
            block.readout.weight.data.normal_(std=0.01)
            block.graph.gates.bias.data += 1
    for variant in variants:
        _check_coupling_mask(model, variant)
    require(not can_generate or _is_cache_consistent(model, variants[-1]), "cached generation differs")
