import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig, StaticCache

from kuramoto_hf import settle_steps
from kuramoto_hf.modeling import coupling
from tests.kuramoto.modeling.coupled import assert_outputs_close, build_coupled_model, compute_output, sample_token_ids
from tests.kuramoto.modeling.test_masking import DECODERS, SCHEDULES

LEFT_PADDED = {"input_ids": sample_token_ids(2, 5), "attention_mask": torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])}


def generate_with_logits(model, inputs=LEFT_PADDED, **options):
    actual = model.generate(**inputs, max_new_tokens=5, return_dict_in_generate=True, output_logits=True, **options)
    return actual.sequences, torch.stack(actual.logits)


@pytest.mark.parametrize("family", [*DECODERS, "t5"])
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}], ids=["greedy", "beams", "static"]
)
@SCHEDULES
def test_cached_generation_equals_uncached(build_model, family, options, schedule):
    model = build_model(family)
    with settle_steps(model, 5, **schedule):
        assert_outputs_close(
            generate_with_logits(model, **options),
            generate_with_logits(model, use_cache=False, num_beams=options.get("num_beams", 1)),
        )


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", ["lazy", "dynamic", "static"])
def test_prompt_cache_can_be_copied_cropped_and_reset(build_model, kind, fused, monkeypatch):
    monkeypatch.setattr(coupling, "MAX_STORED_KEYS", 0 if fused else 512)
    model, ids, other = build_model(), sample_token_ids(1, 9), sample_token_ids(1, 3, seed=1)
    cache = {
        "lazy": DynamicCache(),
        "dynamic": DynamicCache(config=model.config),
        "static": StaticCache(model.config, max_cache_len=16),
    }[kind]
    whole = compute_output(model, ids)
    compute_output(model, ids[:, :4], cache=cache)
    compute_output(model, other, cache=copy.deepcopy(cache))
    compute_output(model, other, cache=cache)
    cache.crop(-3)
    assert_outputs_close(compute_output(model, ids[:, 4:], cache=cache), whole[:, 4:])
    cache.reset()
    assert_outputs_close(compute_output(model, ids, cache=cache), whole)


def test_prompt_lookup_decoding_crops_the_cache(build_model):
    model, inputs = build_model(), {"input_ids": sample_token_ids(1, 4).repeat(1, 3)}
    assert_outputs_close(
        generate_with_logits(model, inputs, prompt_lookup_num_tokens=3),
        generate_with_logits(model, inputs, use_cache=False),
    )


def test_training_mode_generates_with_default_steps(build_model):
    model = build_model()
    # Entity coupling prunes its graph only in evaluation mode.
    with settle_steps(model.train(model.active_peft_config.coupling == "entity"), 3):
        expected = generate_with_logits(model)
    for use_cache in (True, False):
        assert_outputs_close(generate_with_logits(model.train(), use_cache=use_cache), expected)


def test_cache_filled_without_the_block_raises():
    model, ids, cache = build_coupled_model(), sample_token_ids(1, 6), DynamicCache()
    with model.disable_adapter():
        compute_output(model, ids[:, :4], cache=cache)
    with pytest.raises(ValueError, match="contains 4 earlier tokens"):
        compute_output(model, ids[:, 4:], cache=cache)


def test_cache_filled_with_another_step_count_raises(build_model):
    model, ids, cache = build_model(), sample_token_ids(1, 6), DynamicCache()
    compute_output(model, ids[:, :4], cache=cache)
    with settle_steps(model, 9), pytest.raises(ValueError, match="after changing settle_steps"):
        compute_output(model, ids[:, 4:], cache=cache)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "offloaded"}], ids=str)
@SCHEDULES
def test_cached_generation_on_cuda_equals_uncached_on_cpu(build_model, options, schedule, fused, monkeypatch):
    monkeypatch.setattr(coupling, "MAX_STORED_KEYS", 0 if fused else 512)
    model = build_model().float()
    with settle_steps(model, 5, **schedule):
        expected = generate_with_logits(model, use_cache=False, num_beams=options.get("num_beams", 1))
        actual = generate_with_logits(
            model.cuda(), {name: each.cuda() for name, each in LEFT_PADDED.items()}, **options
        )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3, check_device=False)


def test_padded_prompt_can_be_cropped_and_reordered_before_its_states_are_computed(build_model):
    model, ids, cache = build_model(), sample_token_ids(2, 7), DynamicCache()
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1] * 7])
    expected = compute_output(model, ids, attention_mask=mask).flip(0)
    compute_output(model, ids[:, :6], attention_mask=mask[:, :6], cache=cache)
    cache.crop(-2)
    cache.batch_select_indices(torch.tensor([1, 0]))
    actual = compute_output(model, ids.flip(0)[:, 4:], attention_mask=mask.flip(0), cache=cache)
    assert_outputs_close(actual, expected[:, 4:])


def test_forward_pass_without_generation_caches_nothing_per_step(build_model):
    model = build_model()

    def count_cached_elements(steps):
        with torch.no_grad(), settle_steps(model, steps):
            cache = model(sample_token_ids(2, 6)).cache
        return sum(tensor.numel() for layer in cache.layers for tensor in getattr(layer, "tensors", {}).values())

    assert count_cached_elements(2) == count_cached_elements(64) > 0


def test_static_cache_keeps_its_addresses_and_can_be_reused_with_another_step_count(build_model):
    model, ids = build_model(), sample_token_ids(1, 6)
    cache, addresses = StaticCache(model.config, max_cache_len=8), set()
    for token in ids.split(2, dim=1):
        compute_output(model, token, cache=cache)
        addresses.add(tuple(tensor.data_ptr() for tensor in cache.layers[-1].tensors.values()))
    assert len(addresses) == 1
    cache.reset()
    with settle_steps(model, 5):
        compute_output(model, ids[:, :4], cache=cache)
        assert_outputs_close(compute_output(model, ids[:, 4:], cache=cache), compute_output(model, ids)[:, 4:])


def test_last_layer_of_an_offloaded_cache_prefetches_the_first():
    model, cache, prefetched = build_coupled_model(), DynamicCache(), []
    compute_output(model, sample_token_ids(1, 3), cache=cache)
    cache.prefetch_stream = nullcontext()  # A real stream requires an accelerator.
    for index, layer in enumerate(cache.layers):
        layer.prefetch = partial(prefetched.append, index)
    cache.prefetch(model.config.num_hidden_layers, only_non_sliding=False)
    assert prefetched == [0]


def test_continuous_batching_raises_instead_of_mixing_requests(build_model):
    config = GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = ContinuousBatchingConfig(num_blocks=8, page_size=16, max_batch_tokens=32)
    model, prompts = build_model().float(), sample_token_ids(2, 5).tolist()
    with pytest.raises(ValueError, match="Continuous batching"):
        model.generate_batch(prompts, config, continuous_batching_config=sizes, progress_bar=False)
