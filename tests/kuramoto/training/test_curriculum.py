import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import RandomSampler

from kuramoto_hf.training.arguments import parse_finetune_arguments
from kuramoto_hf.training.curriculum import CurriculumSampler


def build_sampler(lengths, total):
    return CurriculumSampler(RandomSampler(lengths), np.array(lengths), total, torch.Generator().manual_seed(0))


@given(lengths=st.lists(st.integers(1, 9), min_size=1, max_size=50), total=st.integers(0, 500))
def test_an_epoch_has_every_example_once(lengths, total):
    assert sorted(build_sampler(lengths, total)) == list(range(len(lengths)))


def test_only_the_first_quarter_of_a_run_is_short():
    sampler = build_sampler(list(range(1000)), 400)
    order = list(sampler)
    assert max(order[:100]) < 400
    assert 450 < np.mean(order[100:400]) < 550
    sampler.is_first_epoch = False
    assert 400 < np.mean(list(sampler)[:100]) < 600


def test_couple_tokens_implies_the_curriculum():
    flags = [], ["--couple_tokens"], ["--couple_tokens", "--curriculum", "false"]
    assert [parse_finetune_arguments(each).run.curriculum for each in flags] == [False, True, False]
