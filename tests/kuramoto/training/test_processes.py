import json
import socket
import subprocess
import sys

import pytest
import torch

from kuramoto_hf import load_kuramoto
from tests.kuramoto import tiny
from tests.kuramoto.results import assert_same_weights, compute_completion_loss, get_logged_values, load_weights


def launch_workers(jobs, tmp_path, root):
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}".split()
    command = [sys.executable, *torchrun, "-m", "tests.kuramoto.training.worker", str(tmp_path / "jobs.json")]
    process = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=1200)
    assert process.returncode == 0, process.stderr[-6000:]


def test_two_processes_match_one_process(flags, finetune, skip_improvement_check, job, tmp_path, request, subtests):
    # Seven records: the last batch is short on one process and missing on the other.
    validation = tiny.make_pair_records()[::6]
    shared_flags = {"optim": "sgd", "learning_rate": 0.5, "logging_steps": 1, "per_device_eval_batch_size": 3}
    shared_flags |= {"validation_file": tiny.write_records(tmp_path / "validation.csv", validation)}
    half_batch_flags = shared_flags | {"per_device_train_batch_size": 2}
    classification_file = tiny.write_records(tmp_path / "labelled.csv", tiny.make_classification_records())
    others = {
        "truncated": {"dynamics": "original", "steps": 4, "grad_steps": 2},
        "coupled": {"couple_tokens": True, "gain": 16, "learning_rate": 1e-3},
        "classifier": {
            "model": "bert",
            "train_file": classification_file,
            "validation_file": classification_file,
            "max_eval_samples": 7,
        },
        "seq2seq": {"model": "t5", "max_steps": 2},
    }
    runs = {"reference": {}} | others
    launch_workers(
        [
            *(
                ("run", flags(**half_batch_flags | overrides, output_dir=tmp_path / f"two {name}"))
                for name, overrides in runs.items()
            ),
            ("stop", flags(**half_batch_flags, output_dir=tmp_path / "resumed")),
            ("run", flags(**half_batch_flags, output_dir=tmp_path / "resumed", resume_from_checkpoint=[])),
            ("shard", flags(**shared_flags, output_dir=tmp_path / "sharded")),
        ],
        tmp_path,
        request.config.rootpath,
    )

    for name, overrides in runs.items():
        with subtests.test(f"{name}: the same update, schedule and metrics, with each record counted once"):
            single = finetune(**shared_flags | overrides, output_dir=tmp_path / name)
            distributed = json.loads((tmp_path / f"two {name}" / "all_results.json").read_text())
            assert (single["world_size"], distributed["world_size"], distributed["eval_samples"]) == (1, 2, 7)
            assert_same_weights(tmp_path / f"two {name}", tmp_path / name, atol=1e-4)
            for metric_name in "loss", "learning_rate":
                assert get_logged_values(tmp_path / f"two {name}", metric_name) == pytest.approx(
                    get_logged_values(tmp_path / name, metric_name), 1e-4
                )
            metrics = [key.removeprefix("base_") for key in single if key.startswith("base_")]
            assert [distributed[key] for key in metrics] == pytest.approx([single[key] for key in metrics], rel=1e-4)
            if name == "reference":
                assert distributed["eval_loss"] == pytest.approx(
                    compute_completion_loss(tmp_path / "two reference", validation), abs=1e-5
                )

    with subtests.test("a signal to one process stops both, resumably"):
        assert (tmp_path / "resumed" / "checkpoint-2" / "rng_state_1.pth").is_file()
        assert_same_weights(tmp_path / "resumed", tmp_path / "two reference")

    with subtests.test("a sharded run saves unsharded tensors"):
        opened_job = job(**shared_flags)
        model = opened_job.load_model()
        opened_job.task.compute_losses(
            model.eval(), opened_job.task.collate(list(opened_job.splits.validation))
        ).mean().backward()
        torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.01).step()
        model.save_pretrained(tmp_path / "unsharded")
        assert_same_weights(tmp_path / "sharded", tmp_path / "unsharded", atol=1e-5)
        assert load_weights(tmp_path / "sharded").keys() == load_weights(tmp_path / "reference").keys()
        load_kuramoto(tmp_path / "sharded")
