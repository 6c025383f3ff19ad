from functools import partial

import pytest

from kuramoto_hf.ops import graph
from tests.kuramoto.modeling.coupled import build_coupled_model


@pytest.fixture(params=["attention", "entity", "entity_indexed"])
def build_model(request, monkeypatch):
    """`build_coupled_model` for each coupling, and for both forms of the entity graph."""
    if request.param == "entity_indexed":
        monkeypatch.setattr(graph, "MAX_DENSE_KEYS", 0)
    return partial(build_coupled_model, coupling=request.param.removesuffix("_indexed"))
