"""Every task loads the pretrained backbone of every model family. Only a head may be new."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from kuramoto_hf import load_kuramoto
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny

RECORDS = {
    "causal_lm": tiny.make_pair_records,
    "seq2seq": tiny.make_pair_records,
    "sequence_classification": tiny.make_classification_records,
    "multi_label_classification": tiny.make_multi_label_records,
    "regression": tiny.make_regression_records,
    "token_classification": tiny.make_tagging_records,
    "question_answering": tiny.make_question_records,
}
DECODERS = "llama", "gpt2", "qwen2", "qwen3", "mistral", "mixtral", "gemma2", "phi", "gpt_neox"
ENCODERS = "bert", "roberta", "distilbert"
# transformers has no question-answering class for these.
UNSUPPORTED = {("gemma2", "question_answering"), ("phi", "question_answering")}
CASES = [
    (family, task)
    for family in (*DECODERS, *ENCODERS, "t5")
    for task in RECORDS
    if task != "causal_lm" or family in DECODERS
    if task != "seq2seq" or family == "t5"
]


@pytest.fixture(scope="module")
def checkpoints(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    for family in (*DECODERS, *ENCODERS):
        config = transformers.AutoConfig.for_model(family, vocab_size=tiny.VOCAB_SIZE, **tiny.SIZES)
        is_decoder = family in DECODERS
        model = tiny.build_causal_lm(family) if is_decoder else transformers.AutoModelForMaskedLM.from_config(config)
        model.save_pretrained(root / family)
        tiny.build_tokenizer().save_pretrained(root / family)
    return {path.name: path for path in (*models.iterdir(), *root.iterdir())}


def assert_backbone_is_pretrained(model, checkpoint):
    """Compare by value, because the parameter names depend on the head."""
    expected = transformers.AutoModel.from_pretrained(checkpoint)
    actual = {parameter.detach().numpy().tobytes() for parameter in model.parameters() if not parameter.requires_grad}
    # The token classifier of T5 has no decoder.
    skipped = ("pooler", "decoder") if "T5ForToken" in type(model.get_base_model()).__name__ else "pooler"
    parameters = {name: value for name, value in expected.named_parameters() if not name.startswith(skipped)}
    assert [name for name, value in parameters.items() if value.detach().numpy().tobytes() not in actual] == []
    trainable = sum(value.numel() for name, value in model.named_parameters() if "modules_to_save" in name)
    assert trainable < 0.2 * expected.num_parameters()


@pytest.mark.parametrize(("family", "task"), CASES)
def test_text_task_loads_and_reloads_the_pretrained_backbone(job, checkpoints, tmp_path, family, task):
    file = tiny.write_records(tmp_path / "records.jsonl", RECORDS[task]())
    flags = {"model_name_or_path": checkpoints[family], "train_file": file, "task": task}
    if (family, task) in UNSUPPORTED:
        with pytest.raises(UserError, match=f"does not support the task {task}"):
            job(**flags)
        return
    model = job(**flags).load_model()
    assert_backbone_is_pretrained(model, checkpoints[family])
    if task == "question_answering":  # The task whose key prefix differs from that of the checkpoint.
        model.save_pretrained(tmp_path / "adapter")
        assert_backbone_is_pretrained(load_kuramoto(tmp_path / "adapter"), checkpoints[family])


@pytest.mark.parametrize("family", ["vit", "resnet"])
def test_image_task_loads_the_pretrained_backbone(job, models, tmp_path, family):
    model = job(family, train_file=tiny.write_images(tmp_path / "images", count=4)).load_model()
    assert_backbone_is_pretrained(model, models / family)


@pytest.mark.parametrize("task", ["causal_lm", "sequence_classification", "question_answering"])
@pytest.mark.parametrize("replacement", [None, torch.zeros(3, 3)], ids=["missing", "mismatched"])
def test_incomplete_backbone_is_rejected(finetune, tmp_path, output_directory, task, replacement):
    tiny.build_causal_lm().save_pretrained(tmp_path / "base")
    tiny.build_tokenizer().save_pretrained(tmp_path / "base")
    tensors = load_file(tmp_path / "base" / "model.safetensors") | {"model.layers.1.mlp.up_proj.weight": replacement}
    save_file({key: value for key, value in tensors.items() if value is not None}, tmp_path / "base/model.safetensors")
    file = tiny.write_records(tmp_path / "records.jsonl", RECORDS[task]())
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.up_proj\.weight"):
        finetune(model_name_or_path=tmp_path / "base", train_file=file)
    assert not output_directory.exists()
