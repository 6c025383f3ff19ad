import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import settings

from tests.loopback_hub import Hub

ROOT = Path(__file__).parents[1]

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """An empty hub on the loopback interface with an empty cache, for this process and those that it starts."""
    from huggingface_hub import constants, hf_api

    server, home = Hub(), tmp_path_factory.mktemp("hub-home")
    environment = {
        "HF_ENDPOINT": server.url,
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_TOKEN": "hf_loopback_secret",
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_OFFLINE": "0",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    # The client reads the environment once, on import.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(autouse=True)
def offline_by_default(request, monkeypatch):
    """Only tests marked `pretrained` may reach the real hub."""
    if not request.node.get_closest_marker("pretrained") and "hub" not in request.fixturenames:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def run_python(tmp_path):
    """Run code in a fresh process in `tmp_path`, as if the packages in `without` were not installed; return stdout."""

    def run(code, without=()):
        prelude = f"import sys; sys.modules.update(dict.fromkeys({list(without)!r}))\n"
        python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        process = subprocess.run(
            [sys.executable, "-c", prelude + textwrap.dedent(code)],
            cwd=tmp_path,
            env={**os.environ, "HF_MODULES_CACHE": str(tmp_path / "remote-modules"), "PYTHONPATH": python_path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr[-4000:]
        return process.stdout

    return run


@pytest.fixture
def private_modules_cache(tmp_path_factory, monkeypatch):
    """Keep the remote code that a test loads out of the user's cache."""
    directory = str(tmp_path_factory.getbasetemp() / "remote-modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", directory)
    monkeypatch.setenv("HF_MODULES_CACHE", directory)
