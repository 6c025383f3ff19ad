"""Tiny models whose coupled blocks are far from the identity."""

import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM

from kuramoto_hf import KuramotoBlock, inject_kuramoto
from kuramoto_hf.modeling.entity_graph import SENTENCE_RADIUS
from kuramoto_hf.modeling.hooks import iter_blocks
from kuramoto_hf.modeling.masking import AttentionMask
from kuramoto_hf.modeling.token_history import TokenHistory
from kuramoto_hf.ops.graph import Neighborhood
from tests.kuramoto.models import perturb

SIZES = {"vocab_size": 40, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 3, "pad_token_id": 0}
_LLAMA = {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
FAMILIES = {
    "llama": _LLAMA,
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 24},
    "mistral": {**_LLAMA, "sliding_window": 4},
    "gemma3_text": {**_LLAMA, "sliding_window": 4, "layer_types": ["sliding_attention", *["full_attention"] * 2]},
    "bert": {"intermediate_size": 24},
    "modernbert": {"intermediate_size": 24, "local_attention": 4},
    "t5": {"d_kv": 8, "d_ff": 24, "num_decoder_layers": 2, "decoder_start_token_id": 0},
}


def randomize_block(block):
    """Give the keys every lag, and make the update as large as the hidden state."""
    perturb(block, size=0.002)
    with torch.no_grad():
        block.out.weight.normal_(std=0.3)
        block.tokens.key_lags.normal_(std=0.01)
    return block


def build_coupled_block(width=6, **settings):
    torch.manual_seed(0)
    return (
        randomize_block(KuramotoBlock(width, **{"H": 4, "steps": 3, "gain": 16, **settings}, couple_tokens=True))
        .double()
        .eval()
    )


def randomize_entity_block(block):
    """Make some tokens entities and some boundaries, and open enough gates that most tokens receive a drive."""
    lexicon = perturb(block, size=0.01).graph.lexicon
    with torch.no_grad():
        lexicon.directions.normal_(std=0.5)
        lexicon.bias.copy_(torch.tensor([1.0, -1.0, -1.0, 0.0, 0.0]))
        lexicon.prior_bias.fill_(-2.0)
        block.graph.gates.bias[:2] += 1
        block.readout.weight.normal_(std=0.03)
    return block


def build_coupled_model(family="llama", layers=(0, 1), attention="sdpa", steps=3, coupling="attention", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family], eos_token_id=None, bos_token_id=1)
    auto = {"bert": AutoModel, "modernbert": AutoModel, "t5": transformers.AutoModelForSeq2SeqLM}
    base = auto.get(family, AutoModelForCausalLM).from_config(config, attn_implementation=attention)
    # Eager attention turns a float64 mask into NaN.
    base = base if attention == "eager" else base.double()
    model = inject_kuramoto(base, layers, couple_tokens=True, coupling=coupling, H=4, steps=steps, gain=16, **settings)
    for *_, block in iter_blocks(model):
        if block.coupling == "attention":
            randomize_block(block).J.data *= 8  # Other initial states then reach other fixed points.
        elif block.coupling == "entity":
            randomize_entity_block(block)
        elif block.coupling == "match":
            perturb(block, size=0.01).out.weight.data.normal_(std=0.1)
    return model.eval()


def sample_token_ids(*shape, seed=0):
    """Few distinct ids, so that tokens recur."""
    return torch.randint(3, 9, shape, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def compute_output(model, ids, **inputs):
    return model(input_ids=ids, **inputs)[0]


def assert_outputs_close(actual, expected):
    # Some models compute their norms and rotations in float32 whatever their dtype.
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=2e-5)


def classify_embeddings(lexicon, embeddings, is_causal=False):
    """Return the classes of one sequence of embeddings, `(tokens, size)`."""
    history = TokenHistory({}, AttentionMask.from_attention_mask(None, is_causal, embeddings[None]), 1)
    nearby = Neighborhood(history.positions, history.first, history.last, history.is_key, SENTENCE_RADIUS)
    return lexicon(embeddings[None], nearby, history)[1]
