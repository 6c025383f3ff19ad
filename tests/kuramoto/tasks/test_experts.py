import pytest
import torch
from transformers import SwitchTransformersConfig, SwitchTransformersForConditionalGeneration

from kuramoto_hf import inject_kuramoto
from kuramoto_hf.preprocessing.arguments import DataArguments
from kuramoto_hf.tasks.causal import Pairs
from kuramoto_hf.tasks.seq2seq import Seq2Seq
from tests.kuramoto import tiny

EXPERTS = {"output_router_logits": True, "num_local_experts": 4}


def build_switch_transformer():
    sizes = {"d_model": 32, "d_ff": 48, "d_kv": 16, "num_heads": 2, "num_layers": 2, "num_decoder_layers": 2}
    sparse = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "num_experts": 4}
    config = SwitchTransformersConfig(
        vocab_size=tiny.VOCAB_SIZE,
        decoder_start_token_id=0,
        output_router_logits=True,
        router_z_loss_coef=0.5,
        **sizes,
        **sparse,
    )
    return SwitchTransformersForConditionalGeneration(config)


@pytest.mark.parametrize(
    ("task_class", "build_base"),
    [
        (Pairs, lambda: tiny.build_causal_lm("jetmoe", aux_loss_coef=0.5, kv_channels=16, **EXPERTS)),
        (Pairs, lambda: tiny.build_causal_lm("mixtral", router_aux_loss_coef=0.5, **EXPERTS)),
        (Seq2Seq, build_switch_transformer),
    ],
    ids=["jetmoe", "mixtral", "switch"],
)
def test_mixture_of_experts_loss_matches_the_model_with_fast_paths(task_class, build_base):
    def compute_loss_and_gradient(compute):
        torch.manual_seed(0)
        loss = compute()
        return loss, torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])

    model = inject_kuramoto(build_base(), H=4, groups=1)
    task = task_class(DataArguments(max_length=128), {}, model.config, tiny.build_tokenizer())
    sequences = [torch.randint(5, 250, (length,)).tolist() for length in (90, 7, 11, 30, 5)]
    batch = task.collate([{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in sequences])
    task.enable_fast_paths(model.eval(), split_batches=True)
    model.train()
    actual = compute_loss_and_gradient(
        lambda: task.compute_losses(model, batch).sum() / task.count_targets(batch).sum()
    )
    torch.testing.assert_close(
        actual, compute_loss_and_gradient(lambda: model(**batch, use_cache=False).loss), rtol=1e-3, atol=1e-4
    )
