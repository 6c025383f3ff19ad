import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.kuramoto.results import assert_same_weights

pytestmark = pytest.mark.slow


def run_command(*command, **options):
    process = subprocess.run([str(item) for item in command], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_command_and_module_train_the_same_weights(flags, tmp_path, request, source):
    project, target = tmp_path / "project", tmp_path / "site"
    for package in "kuramoto_hf", "linsys_hf":
        shutil.copytree(request.config.rootpath / package, project / package, ignore=shutil.ignore_patterns("*.pyc"))
    for file in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(request.config.rootpath / file, project)
    if source == "wheel":
        run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, project)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for argv in "init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m all":
            run_command("git", *argv.split(), cwd=project)
        requirement = f"git+{project.as_uri()}"
    run_command(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, requirement)

    process_options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}}
    origin = run_command(
        sys.executable,
        "-c",
        "from importlib.util import find_spec; print(find_spec('kuramoto_hf').origin)",
        **process_options,
    )
    assert origin.startswith(str(target))
    run_command(target / "bin" / "kuramoto", "finetune", *flags(output_dir="command"), **process_options)
    launch = sys.executable, "-m", "accelerate.commands.launch", "--num_processes", 1
    run_command(*launch, "-m", "kuramoto_hf.finetune", *flags(output_dir="module"), **process_options)
    assert_same_weights(tmp_path / "command", tmp_path / "module", atol=1e-5)
    results = json.loads((tmp_path / "module" / "all_results.json").read_text())
    assert results["eval_loss"] < results["base_eval_loss"]
