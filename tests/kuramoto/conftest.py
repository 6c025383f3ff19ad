import pytest

from tests.kuramoto.fixtures import (
    finetune,
    flags,
    job,
    models,
    output_directory,
    pairs_file,
    private_datasets_cache,
    skip_improvement_check,
)
from tests.kuramoto.models import build_model, build_tokenizer

__all__ = [
    "finetune",
    "flags",
    "job",
    "models",
    "output_directory",
    "pairs_file",
    "private_datasets_cache",
    "skip_improvement_check",
]


@pytest.fixture
def base_directory(tmp_path):
    build_model().save_pretrained(tmp_path / "base")
    build_tokenizer().save_pretrained(tmp_path / "base")
    return tmp_path / "base"
