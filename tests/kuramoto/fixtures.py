from contextlib import ExitStack

import pytest

from kuramoto_hf.training.arguments import parse_finetune_arguments
from kuramoto_hf.training.job import open_job
from kuramoto_hf.training.run import TrainingRun
from tests.kuramoto import tiny
from tests.kuramoto.results import build_argv, run_finetune

# A short float32 run on the CPU.
DEFAULT_FLAGS = {
    "max_steps": 4,
    "per_device_train_batch_size": 4,
    "dtype": "float32",
    "use_cpu": True,
    "disable_tqdm": True,
    "keep_best": False,
    "ramp_steps": 0,
    "H": 8,
    "groups": 2,
}


@pytest.fixture(autouse=True)
def private_datasets_cache(tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.getbasetemp() / "datasets-cache"
    monkeypatch.setenv("HF_DATASETS_CACHE", str(cache))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", cache)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN", 0)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    tiny.save_models(root)
    return root


@pytest.fixture
def pairs_file(tmp_path):
    return tiny.write_records(tmp_path / "pairs.csv", tiny.make_pair_records())


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def flags(models, output_directory, pairs_file):
    """Build the command line of a run. Each keyword is a flag, and None omits it."""

    def build_flags(model="llama", **overrides):
        paths = {"model_name_or_path": models / model, "train_file": pairs_file, "output_dir": output_directory}
        return build_argv(**DEFAULT_FLAGS | paths | overrides)

    return build_flags


@pytest.fixture
def finetune(flags):
    """Run the command. Like the command, it raises NoImprovementError."""
    return lambda *args, **overrides: run_finetune(flags(*args, **overrides))


@pytest.fixture
def skip_improvement_check(monkeypatch):
    """For a test that needs a saved adapter from a run that is too short to learn its task."""
    monkeypatch.setattr(TrainingRun, "check_improvement", lambda *_: None)


@pytest.fixture
def job(flags):
    """Open a job: the task and its preprocessed data, before any weights are loaded."""
    with ExitStack() as stack:
        yield lambda *args, **overrides: stack.enter_context(
            open_job(parse_finetune_arguments(flags(*args, **overrides)))
        )
