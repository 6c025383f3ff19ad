import pytest

from tests.kuramoto import tiny
from tests.kuramoto.results import predict_file


@pytest.fixture
def records_file(tmp_path):
    return lambda records, name="rows.jsonl": tiny.write_records(tmp_path / name, records)


@pytest.fixture
def predict(output_directory):
    """Return the predictions of the adapter that the `finetune` fixture saved."""
    return lambda file, *argv, batch_size=8: predict_file(output_directory, file, *argv, batch_size=batch_size)
