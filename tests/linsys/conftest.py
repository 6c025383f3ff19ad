import pytest
import torch

from linsys_hf import LoopedTransformer, cli
from tests.linsys.support import DATA


@pytest.fixture
def bundled():
    return LoopedTransformer.from_pretrained("bundled")


@pytest.fixture(scope="session")
def authors_repo(tmp_path_factory):
    """The layout of the published repo, with the reference weights under both key layouts."""
    repo = tmp_path_factory.mktemp("authors")
    run = repo / "checkpoints" / "pk8_b1024"
    run.mkdir(parents=True)
    (repo / "model.pt").write_bytes((DATA / "model.pt").read_bytes())
    (repo / "config.json").write_text('{"dtype": "bf16", "n_head": 4}')
    old = {"transformer.block.block.attn.bias": torch.ones(1, 1, 4, 4)}
    for key, tensor in torch.load(DATA / "model.pt").items():
        key = key.replace("block.", "block.block.").replace("mlp.0", "mlp.c_fc").replace("mlp.2", "mlp.c_proj")
        old[key if key.startswith("lm_head") else f"transformer.{key}"] = tensor
    torch.save(old, run / "model_2000.pt")
    torch.save({"optimizer": {"state": {}}, "step": 156000}, run / "train_state_156000.pt")
    return repo


@pytest.fixture
def linsys(capsys, monkeypatch, tmp_path):
    """Run the command in `tmp_path`, in this process. Returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*argv):
        capsys.readouterr()
        try:
            cli.main([str(word) for word in argv])
        except SystemExit as error:
            return error.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run
