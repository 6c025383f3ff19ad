"""Every family is verified by a real forward pass, as in the sweep over all model types."""

import pytest
import torch
import transformers

from kuramoto_hf import inject_kuramoto, list_stacks, load_kuramoto
from scripts.sweep.shrinking import build_model_and_inputs, iter_candidate_inputs
from scripts.sweep.verifying import VerificationError, verify, verify_export
from tests.kuramoto.models import IDS, build_model, compute_logits, perturb

pytestmark = pytest.mark.usefixtures("private_modules_cache")
FAMILIES = {
    "decoder": "gpt2 llama mistral qwen3 gemma2 phi3 gpt_neox opt bloom falcon",
    "encoder": "bert roberta distilbert deberta-v2 modernbert albert xlm mobilebert",
    "encoder-decoder": "t5 bart marian",
    "experts": "mixtral qwen3_moe switch_transformers",
    "state-space": "mamba jamba rwkv",
    "vision": "vit swin convnext resnet segformer mobilenet_v2 dinov2 cvt",
    "audio": "whisper wav2vec2 hubert",
    "towers": "clip siglip llava",
}


@pytest.mark.parametrize("model_type", " ".join(FAMILIES.values()).split())
def test_blocks_work_in_this_family(model_type):
    model, inputs = build_model_and_inputs(model_type)
    verify_export(verify(model, inputs), inputs)


@pytest.mark.parametrize(("model_type", "stack"), [("t5", "encoder"), ("clip", "vision_model")])
def test_blocks_work_in_a_stack_that_is_not_the_default(model_type, stack):
    model, inputs = build_model_and_inputs(model_type)
    assert stack not in next(entry.name for entry in list_stacks(model) if entry.default)
    verify(model, inputs, stack=stack)


def test_verification_detects_a_discarded_block_output():
    model = build_model()
    model.model.layers[-1].register_forward_hook(lambda layer, args, output: args[0])
    with pytest.raises(VerificationError, match=r"no gradient reaches model\.layers\.3"):
        verify(model, {"input_ids": IDS})


def test_blocks_in_the_looped_model_train_and_reload_through_the_hub(hub):
    from linsys_hf import LoopedTransformer, LoopedTransformerConfig

    config = LoopedTransformerConfig(hidden_size=16, num_attention_heads=2, intermediate_size=16, num_unknowns=2)
    ids = torch.tensor([[1, 0, 3, 2, 4, 0, 1, 3, 1, 4, 5, 6, 6]])
    verify(LoopedTransformer(config).eval(), {"input_ids": ids})
    LoopedTransformer(config).push_to_hub("tester/looped")
    model = perturb(inject_kuramoto(LoopedTransformer.from_pretrained("tester/looped"), H=4)).eval()
    model.push_to_hub("tester/blocks")
    results = [
        (torch.manual_seed(0), compute_logits(entry, ids))[1] for entry in (model, load_kuramoto("tester/blocks"))
    ]
    assert torch.equal(*results)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "auto_class"),
    [
        ("openai-community/gpt2", "AutoModelForCausalLM"),
        ("HuggingFaceTB/SmolLM2-135M", "AutoModelForCausalLM"),
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
        ("microsoft/resnet-50", "AutoModelForImageClassification"),
    ],
)
def test_blocks_work_with_pretrained_weights(name, auto_class):
    model = getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32)
    verify(model, next(iter_candidate_inputs(model)), layers=None)
