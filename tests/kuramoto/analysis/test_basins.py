import numpy as np

from kuramoto_hf.analysis.basins import compute_block_basin
from kuramoto_hf.analysis.tracing import record_block_calls
from kuramoto_hf.modeling.hooks import iter_blocks
from tests.kuramoto.modeling.coupled import build_coupled_model, sample_token_ids
from tests.kuramoto.models import build_trained_model


def count_basins(model):
    field = compute_block_basin(record_block_calls(model, {"input_ids": sample_token_ids(1, 4)})[0], res=8, steps=60)
    assert field.readouts.shape == (8, 8, 4)
    return len(np.unique(field.answers))


def test_stable_block_has_one_basin():
    assert count_basins(build_trained_model(dynamics="stable")) == 1


def test_strong_coupling_has_several_basins():
    model = build_coupled_model()
    for *_, block in iter_blocks(model):
        block.J.data.fill_(20.0)
    assert count_basins(model) > 1
