import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kuramoto_hf import cli
from kuramoto_hf.cli import compare
from kuramoto_hf.comparison import sweep
from kuramoto_hf.comparison.baselines import load_lora_model
from kuramoto_hf.comparison.report import Trial, format_comparison
from kuramoto_hf.inference.evaluate import evaluate_examples
from kuramoto_hf.training.job import Job
from kuramoto_hf.training.run import TrainingRun
from tests.kuramoto import tiny


@pytest.fixture
def run_comparison(flags, tmp_path):
    def run_trials(*args, **overrides):
        compare.main(flags(*args, **{"H": 16, "trials": 1, "points": 2} | overrides))
        return json.loads((tmp_path / "out" / "comparison.json").read_text())["trials"]

    return run_trials


def test_every_method_gets_equal_parameters_trials_and_seeds(run_comparison, finetune, tmp_path, capsys):
    methods = ["kuramoto", "lora", "mlp", "one_step", "no_coupling"]
    trials = run_comparison(methods=methods, trials=2, seeds=2)
    assert [(trial["method"], trial["seed"]) for trial in trials] == [
        (m, seed) for m in methods for seed in (42, 42, 43)
    ]
    assert [trial["weights"] for trial in trials[:12]] == pytest.approx([trials[0]["weights"]] * 12, rel=0.02)
    assert len({trial["metrics"]["loss"] for trial in trials}) == 15
    for first, second, repeat in zip(trials[::3], trials[1::3], trials[2::3], strict=True):
        assert repeat["learning_rate"] == min(first, second, key=lambda t: t["tuning_loss"])["learning_rate"]
        assert first["tuning_loss"] != first["metrics"]["loss"]
        assert 0 < first["curve"][0][0] < first["curve"][1][0]
    assert (tmp_path / "out" / "comparison.md").read_text() in capsys.readouterr().out
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == sorted(compare.OUTPUT_FILES)
    assert len(Image.open(tmp_path / "out" / "comparison.png").getcolors(1 << 20)) > 50
    standalone = finetune(H=16, output_dir=tmp_path / "alone")
    halves = sorted([trials[0]["metrics"]["loss"], trials[0]["tuning_loss"]])
    assert halves[0] < standalone["eval_loss"] < halves[1]


def test_trial_matches_finetune(run_comparison, finetune, tmp_path):
    twice = tiny.write_records(tmp_path / "twice.jsonl", tiny.make_pair_records()[:1] * 2)
    [trial] = run_comparison(methods=["kuramoto"], validation_file=twice)
    standalone = finetune(H=16, validation_file=twice, output_dir=tmp_path / "alone")
    assert trial["metrics"]["loss"] == pytest.approx(standalone["eval_loss"], abs=1e-6)


def test_lora_and_blocks_train_on_the_same_batches(job, pairs_file):
    def train_and_record_batches(load_model):
        opened_job, batches = job(max_steps=12, validation_file=pairs_file, save_strategy="no"), []
        run = TrainingRun(opened_job, load_model(opened_job))
        compute_loss = run.trainer.compute_loss

        def record_batch(model, inputs, **kwargs):
            batches.append(inputs["input_ids"].tolist())
            return compute_loss(model, inputs, **kwargs)

        run.trainer.compute_loss = record_batch
        results = run.train()
        examples = opened_job.prepare_test_examples([str(pairs_file)], group_by="prompt")
        metrics = evaluate_examples(opened_job.task, run.trainer.model, examples)
        assert len(metrics) == 1 + len(tiny.make_pair_records())
        assert metrics[None]["loss"] == pytest.approx(results["eval_loss"])
        return batches

    batches = train_and_record_batches(Job.load_model)
    assert len(batches) == 12
    assert train_and_record_batches(load_lora_model) == batches


def test_each_optimizer_is_tried_and_the_better_is_repeated(run_comparison):
    muon, adamw, repeat = run_comparison(methods=["lora"], optimizers=["muon", "adamw"], seeds=2)
    assert muon["tuning_loss"] != adamw["tuning_loss"]
    assert repeat["optimizer"] == min(muon, adamw, key=lambda trial: trial["tuning_loss"])["optimizer"]


@pytest.mark.parametrize("model", ["bert", "resnet"])
def test_lora_trains_a_new_head(run_comparison, tmp_path, model):
    data = (
        tiny.write_records(tmp_path / "a.csv", tiny.make_classification_records())
        if model == "bert"
        else tiny.write_images(tmp_path / "images")
    )
    blocks, lora, head = run_comparison(model, train_file=data, methods=["kuramoto", "lora", "head_only"])
    assert 0 < head["weights"] < blocks["weights"] / 4
    assert lora["weights"] == pytest.approx(blocks["weights"], abs=170)
    assert lora["metrics"].keys() == {"loss", "accuracy", "macro_f1"}


def test_diverged_trial_is_reported_and_an_existing_comparison_is_kept(run_comparison, flags, tmp_path, capsys):
    blocks, lora = run_comparison("gpt2", learning_rate=1e38, warmup_steps=0)
    assert blocks["metrics"]["loss"] is None
    assert lora["metrics"]["loss"] > 0
    assert "diverged in 1 of 1" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        cli.main(["compare", *flags()])
    assert "--overwrite_output_dir" in capsys.readouterr().err


@given(best=st.integers(-4, 4), extra=st.integers(0, 3))
def test_search_finds_the_best_rate_within_its_budget(best, extra):
    rates = []

    def compute_loss(rate):
        rates.append(rate)
        return abs(math.log(rate, sweep.LEARNING_RATE_FACTOR) - best)

    budget = abs(best) + 2 + extra
    assert sweep.search_learning_rate(1.0, budget, compute_loss) == pytest.approx(sweep.LEARNING_RATE_FACTOR**best)
    assert len(set(rates)) == len(rates) == budget


def test_search_lowers_a_diverging_rate():
    assert sweep.search_learning_rate(1.0, 3, lambda rate: math.inf if rate > 0.2 else 1) == pytest.approx(0.16)


def test_table_has_the_range_over_seeds_and_the_time_to_lora_loss():
    def make_trial(method, rate, seed, *curve):
        tuning_loss = math.inf if seed else abs(rate - 0.1)
        return Trial(method, "muon", rate, seed, 1000, list(curve), {"loss": curve[-1][1]}, tuning_loss)

    text = format_comparison(
        [
            make_trial("kuramoto", 0.1, 0, (1, 2.0), (2, 1.0)),
            make_trial("kuramoto", 0.2, 0, (1, 0.1), (2, 0.9)),
            make_trial("kuramoto", 0.05, 0, (1, 3.0), (2, 3.0)),
            make_trial("kuramoto", 0.1, 1, (3, 2.2), (6, 1.4)),
            make_trial("lora", 0.3, 0, (4, 3.0), (8, 2.5)),
            make_trial("mlp", 0.3, 0, (4, 3.0), (8, 2.6)),
        ],
        {"loss": 4.0},
    )
    records = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()[3:6]]
    assert records == [
        ["Kuramoto", "1,000", "Muon", "0.1", "1.2000 (1.0000 to 1.4000)", "4.0", "2.0"],
        ["LoRA", "1,000", "Muon", "0.3", "2.5000", "8.0", "8.0"],
        ["MLP adapter", "1,000", "Muon", "0.3", "2.6000", "8.0", "not reached"],
    ]
    assert ["edge" in line for line in text.splitlines()[-3:]] == [False, True, True]
