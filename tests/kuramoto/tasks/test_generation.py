import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, BartConfig, T5Config

from kuramoto_hf import load_kuramoto
from kuramoto_hf.data.records import PreprocessingStats
from kuramoto_hf.tasks.arguments import TaskArguments
from kuramoto_hf.tasks.causal import Pairs
from kuramoto_hf.tasks.seq2seq import Seq2Seq
from tests.kuramoto import tiny


@pytest.mark.parametrize(
    ("reference", "partial"),
    [
        ("The weather is very nice today.", "The weather is very nice now."),
        ("今天的天气非常好。", "今天的天气非常差。"),
        ("きょうはとてもいい天気です", "きょうはとてもいい気分です"),
        ("วันนี้อากาศดีมาก", "วันนี้อากาศร้อนมาก"),
        ("yes sir", "yes madam"),
    ],
)
def test_bleu_is_100_for_correct_output_and_gives_partial_credit_in_any_script(reference, partial):
    task = Seq2Seq(TaskArguments(), {}, T5Config(), tiny.build_tokenizer())
    assert task.score([reference], [reference]) == pytest.approx({"bleu": 100, "chrf": 100, "exact_match": 1})
    assert 20 < task.score([partial], [reference])["bleu"] < 90


def test_generation_settings_of_the_base_model_do_not_prevent_the_trained_targets(
    finetune, predict, records_file, tmp_path, output_directory
):
    torch.manual_seed(0)
    sizes = {
        f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in [("layers", 1), ("ffn_dim", 32)]
    }
    tokens = {"bos_token_id": 0, "pad_token_id": 2, "eos_token_id": 1, "decoder_start_token_id": 0}
    base = AutoModelForSeq2SeqLM.from_config(BartConfig(vocab_size=tiny.VOCAB_SIZE, d_model=32, **sizes, **tokens))
    base.generation_config.update(min_length=56, max_length=142, encoder_no_repeat_ngram_size=1, forced_eos_token_id=1)
    base.save_pretrained(tmp_path / "base")
    tiny.build_tokenizer("$A </s>").save_pretrained(tmp_path / "base")
    file = records_file([{"prompt": f"ok {index}", "completion": "ok"} for index in range(8)])
    flags = {"max_steps": 40, "learning_rate": 2e-2, "modules_to_save": "lm_head"}
    results = finetune(model_name_or_path=tmp_path / "base", train_file=file, validation_file=file, **flags)
    assert results["eval_exact_match"] == 1
    assert {(prediction.value, prediction.truncated) for prediction in predict(file)} == {("ok", False)}
    assert {(prediction.value, prediction.truncated) for prediction in predict(file, "--max_new_tokens", 1)} == {
        ("o", True)
    }
    assert load_kuramoto(output_directory).generation_config.min_length == 0


@pytest.mark.parametrize("chat", [False, True])
def test_generation_limit_exceeds_the_longest_training_target(job, records_file, chat):
    file = records_file([{"prompt": "p" * 500, "completion": "a" * length} for length in (3, 399, 50)])
    assert job("roomy", train_file=file, validation_file=file, chat=chat).task.max_new_tokens == 500


def test_generation_uses_the_remaining_context_of_each_prompt_in_a_batch():
    model = tiny.build_causal_lm("gpt2", max_position_embeddings=32)
    task = Pairs(TaskArguments(), {}, model.config, tiny.build_tokenizer(), labelled=False)
    task.prepare_model(model, is_new=False)
    model.generation_config.suppress_tokens = [1]
    records = [{"prompt": "a" * length, "reference": None, "index": 0, "location": ""} for length in (2, 10, 5000)]
    examples = list(task.encode(records, stats := PreprocessingStats()))
    assert [example["length"] for example in examples] == [4, 12, 16]
    assert (examples[2]["input_ids"][0], stats.counts["truncated"]) == (0, 1)
    with torch.no_grad():
        _, outputs = task.predict(model, task.collate(examples))
    assert (outputs[:, 2:] >= 0).sum(1).tolist() == [28, 20, 16]
    assert all(
        task.decode([example], [output.numpy()]).truncated for example, output in zip(examples, outputs, strict=True)
    )


@pytest.mark.parametrize(("lengths", "lookup_count"), [((2, 10, 13), None), ((10,), 3)])
@torch.no_grad()
def test_confidence_of_a_completion_equals_that_of_a_full_forward_pass(lengths, lookup_count):
    model = tiny.build_causal_lm("gpt2", max_position_embeddings=32).eval()
    task = Pairs(TaskArguments(), {}, model.config, tiny.build_tokenizer(), labelled=False)
    task.prepare_model(model, is_new=False)
    model.generation_config.prompt_lookup_num_tokens = lookup_count
    prompts = [("abc" * 5)[:length] for length in lengths]
    records = [{"prompt": prompt, "reference": None, "index": 0, "location": ""} for prompt in prompts]
    examples = list(task.encode(records, PreprocessingStats()))
    for example, output in zip(examples, task.predict(model, task.collate(examples))[1], strict=True):
        prompt, completion = example["input_ids"], output[2:][output[2:] >= 0].long().tolist()
        labels = torch.tensor([[-100] * len(prompt) + completion])
        loss = model(torch.tensor([prompt + completion]), labels=labels).loss
        torch.testing.assert_close(output[0], (-loss).exp(), atol=0, rtol=1e-4)
