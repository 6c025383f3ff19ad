import json
import tracemalloc

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kuramoto_hf.data import splits
from kuramoto_hf.tasks.images import load_image
from linsys_hf._shared.errors import UserError
from tests.kuramoto import tiny


def format_examples(job, part="train"):
    return [job.task.show(example) for example in getattr(job.splits, part)]


def format_all_examples(job):
    return sorted(format_examples(job) + format_examples(job, "validation"))


def test_pair_labels_cover_the_completion_and_end_token(job, capsys):
    prepared = job()
    assert prepared.task.processor.pad_token == "</s>"
    assert format_all_examples(prepared) == sorted(
        f"<s>{record['prompt']}\n[[{record['completion']}</s>]]" for record in tiny.make_pair_records()
    )
    batch = prepared.task.collate([prepared.splits.train[index] for index in range(8)])
    assert not batch["attention_mask"].all()
    assert (batch["labels"] == 1).sum(1).tolist() == [1] * 8
    assert (batch["labels"][batch["attention_mask"] == 0] == -100).all()
    assert format_examples(prepared)[0].replace("\n", "\n    ") in capsys.readouterr().out


def test_prompt_template_replaces_the_newline(job):
    assert (
        format_all_examples(job("gpt2", prompt_template="{Q} {prompt} A:"))[0]
        == "{Q} black bicycle? A:[[The bicycle is black.</s>]]"
    )


def test_truncated_and_dropped_records_are_counted(job, tmp_path, pairs_file, capsys):
    records = [
        {"prompt": "short", "completion": "fits"},
        {"prompt": "short too", "completion": "is cut " * 9},
        {"prompt": "leaves no room " * 9, "completion": "lost"},
        {"prompt": "leaves no room either " * 9, "completion": "lost"},
        {"prompt": "no completion", "completion": " "},
    ]
    prepared = job(
        train_file=tiny.write_records(tmp_path / "a.csv", records), validation_file=pairs_file, max_length=24
    )
    assert format_examples(prepared) == ["<s>short\n[[fits</s>]]", "<s>short too\n[[is cut is cut]]"]
    report = "2 examples from 4 records; 1 truncated to 24 tokens; 2 dropped without a target token; 1 dropped for"
    assert report in capsys.readouterr().out


def test_error_if_no_record_has_a_target_token(job):
    with pytest.raises(UserError, match="No training record has a target within --max_length 5"):
        job(max_length=5)


def test_packing_keeps_every_token_and_ends_each_document_once(job, tmp_path):
    documents = ["\n\n".join(f"Paragraph {index} of part {part}." for index in range(30)) for part in range(2)]
    for part, document in enumerate(documents):
        (tmp_path / f"{part}.txt").write_text(document + "\n")
    (tmp_path / "validation.txt").write_text("Other text.")
    prepared = job(
        train_file=[tmp_path / "0.txt", tmp_path / "1.txt"], validation_file=tmp_path / "validation.txt", max_length=50
    )
    assert "".join(
        block.removeprefix("<s>[[").removesuffix("]]") for block in format_examples(prepared)
    ) == "</s>".join([*documents, ""])
    assert set(prepared.splits.train["length"][:-1]) == {50}


def test_python_manual_is_the_default_data(job):
    prepared = job(train_file=None, max_train_samples=20, max_eval_samples=5)
    assert prepared.splits.counts["train"]["rows"] == 20
    assert "Python" in "".join(format_examples(prepared))


def test_split_groups_prompts_and_depends_on_seed_but_not_order(job, tmp_path):
    records = [
        record | {"prompt": spell(record["prompt"])}
        for record in tiny.make_pair_records()
        for spell in (str.lower, str.upper)
    ]

    def get_split_prompts(records, seed):
        prepared = job(
            train_file=tiny.write_records(tmp_path / "a.csv", records), seed=seed, validation_split_percentage=20
        )
        return [
            {text.split("\n")[0].lower() for text in format_examples(prepared, part)}
            for part in ("train", "validation")
        ]

    train, validation = get_split_prompts(records, 1)
    assert (len(train), len(validation), train & validation) == (32, 8, set())
    assert get_split_prompts(records[::-1], 1) == [train, validation] != get_split_prompts(records, 2)


@given(
    records=st.lists(st.tuples(st.integers(-9, 9), st.integers(0, 3)), min_size=1, max_size=60), size=st.integers(1, 30)
)
def test_split_preserves_groups_and_training_labels(records, size):
    groups, labels = np.array(records).T
    train, validation = splits.split_validation(groups, labels, size)
    assert sorted([*train, *validation]) == list(range(len(records)))
    assert not set(groups[train]) & set(groups[validation])
    assert set(labels[train]) == set(labels)
    assert len(validation) or len(set(groups)) <= len(set(labels))
    sample = splits.sample_indices(train, labels, 4, 0, every_label=True)
    assert (len(sample), set(labels[sample])) == (min(4, len(train)), set(labels))


def test_overlap_with_the_validation_file_is_reported(job, pairs_file, capsys):
    job(validation_file=pairs_file)
    assert "40 of the 40 validation inputs are also in the training data" in capsys.readouterr().out


def write_label_file(tmp_path, labels, name="a.jsonl"):
    records = [{"text": f"text {index} {copy}", "label": label} for index, label in enumerate(labels) for copy in "ab"]
    return tiny.write_records(tmp_path / name, records)


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ([10, 2, "1", -1], ["-1", "1", "2", "10"]),
        (["null", "NA", "007", " 1.50"], ["1.50", "007", "NA", "null"]),
    ],
)
def test_labels_keep_their_spelling_and_numbers_sort_by_value(job, tmp_path, labels, names):
    prepared = job("bert", train_file=write_label_file(tmp_path, labels))
    assert list(prepared.task.config.id2label.values()) == names


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["AA", "Aa", "B"], "'AA' and 'Aa' .* differ only in case"),
        (["a", "A", "b"], "'A' and 'a' .* differ only in case"),
        (["same"], "Every usable record has the label 'same'"),
        (["yes", "Yes"], "1 distinct label"),
        (["O", "B-PER", "I-PER"], "contains word tags"),
        (["0 1 0", "1 0 0"], "contains vectors.*--task multi_label_classification"),
        (["a", "b", "a#b"], "several labels.*JSON Lines"),
        (["a", "b", '{"choices": ["a", "c"]}'], "several labels.*--task multi_label_classification"),
        (["[a]", "[b]", "[a, b]"], "several labels"),
        ([1.5, 2, 3, 4, "4 approx"], "line 9: expected a number"),
        (["3,5", "4", "2"], "scores such as '3,5'.*--task regression"),
        ([index * 7 for index in range(30)], "contains scores"),
        (["a", "b", "a|b"], "several labels.*--task multi_label_classification"),
        (["a", ["a", "b"]], "line 3: found the labels"),
    ],
)
def test_implausible_labels_are_rejected(job, tmp_path, labels, message):
    with pytest.raises(UserError, match=message):
        job("bert", train_file=write_label_file(tmp_path, labels))


def test_unknown_validation_label_is_rejected(job, tmp_path):
    with pytest.raises(UserError, match="line 3: the label 'c' is not among the training labels"):
        job(
            "bert",
            train_file=write_label_file(tmp_path, "ab"),
            validation_file=write_label_file(tmp_path, "ac", "b.jsonl"),
        )


def test_truncated_sentence_pair_keeps_its_special_tokens(job, tmp_path):
    records = [{"premise": f"{index} is long", "hypothesis": "so", "label": index % 2} for index in range(6)]
    prepared = job("bert", train_file=tiny.write_records(tmp_path / "a.csv", records), max_length=8)
    assert format_all_examples(prepared)[1] == "<s>1 i</s>so</s> -> [[1]]"
    assert prepared.splits.counts["train"]["truncated"] == len(prepared.splits.train)


def test_modified_file_is_read_again(job, pairs_file):
    before = format_all_examples(job())
    pairs_file.write_text(pairs_file.read_text().replace("The", "One"))
    assert format_all_examples(job()) == [text.replace("The", "One") for text in before]


def test_corrupt_image_is_reported_before_training(job, tmp_path):
    image = tiny.write_images(tmp_path / "images", count=2) / "red" / "1.png"
    image.write_bytes(image.read_bytes()[:200])
    with pytest.raises(UserError, match=r"cannot read the image red.1\.png"):
        job("vit", train_file=tmp_path / "images")


def test_images_are_read_from_split_directories_or_a_table(job, tmp_path):
    tiny.write_images(tmp_path / "images" / "train", count=3)
    tiny.write_images(tmp_path / "images" / "val", count=2)
    prepared = job("vit", train_file=tmp_path / "images")
    assert (len(prepared.splits.train), len(prepared.splits.validation)) == (9, 6)
    records = [
        {"file_name": f"train/{name}/{index}.png", "label": name} for name in ("red", "blue") for index in range(3)
    ]
    tiny.write_records(tmp_path / "images" / "metadata.csv", records)
    assert format_all_examples(job("vit", train_file=tmp_path / "images" / "metadata.csv"))[0].endswith(
        "(20 x 20) -> [[blue]]"
    )


@pytest.mark.parametrize(
    ("image", "colour"),
    [
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), (255, 255, 255)),
        (Image.fromarray(np.full((2, 2), 100 * 256, dtype=np.uint16)), (100, 100, 100)),
    ],
)
def test_transparent_and_16_bit_images_are_converted(tmp_path, image, colour):
    image.save(tmp_path / "a.png")
    assert load_image({"bytes": None, "path": tmp_path / "a.png"}).getpixel((0, 0)) == colour


@pytest.fixture
def dataset(tmp_path):
    """A dataset with two configurations, in the layout of the Hub."""
    directory = tmp_path / "dataset"
    directory.mkdir()
    configs = []
    for name, sizes in {"small": {"train": 30, "validation": 7}, "large": {"train": 3000}}.items():
        for split, size in sizes.items():
            records = [{"question": f"{name} {split} {index}", "answer": "yes"} for index in range(size)]
            datasets.Dataset.from_list(records).to_parquet(directory / f"{name}-{split}.parquet")
        files = [{"split": split, "path": f"{name}-{split}.parquet"} for split in sizes]
        configs.append({"config_name": name, "data_files": files})
    (directory / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    return directory


def test_dataset_configurations_splits_and_slices_are_selected(job, dataset):
    dataset_flags = {"train_file": None, "dataset_name": dataset, "dataset_config_name": "small"}
    prepared = job(**dataset_flags, dataset_train_split="train[:20]")
    assert (len(prepared.splits.train), len(prepared.splits.validation)) == (20, 7)
    assert "small validation" in format_examples(prepared, "validation")[0]
    with pytest.raises(UserError, match=r"no split 'tran'\. Its splits are: train, validation"):
        job(**dataset_flags, dataset_train_split="tran")
    with pytest.raises(UserError, match=r"'small', 'large'"):
        job(**dataset_flags | {"dataset_config_name": "medium"})


@pytest.mark.parametrize("streaming", [False, True])
def test_dataset_is_loaded_from_the_hub(job, dataset, hub, monkeypatch, streaming):
    hub.publish("datasets/someone/questions", dataset)
    monkeypatch.setattr("datasets.config.HF_ENDPOINT", hub.url)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", False)
    prepared = job(train_file=None, dataset_name="someone/questions", dataset_config_name="small", streaming=streaming)
    assert len(prepared.splits.validation) == 7
    assert len(prepared.splits.train) == (16 if streaming else 30)
    with pytest.raises(UserError, match="someone/absent"):
        job(train_file=None, dataset_name="someone/absent", streaming=streaming)


def test_saved_dataset_provides_images_and_class_names(job, tmp_path):
    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=["white", "black"])})
    records = {"img": [Image.new("L", (4, 4), shade) for shade in (250, 0, 251, 1, 252, 2)], "label": [0, 1] * 3}
    datasets.Dataset.from_dict(records, features).save_to_disk(tmp_path / "saved")
    prepared = job("vit", train_file=None, dataset_name=tmp_path / "saved")
    assert prepared.task.config.id2label == {0: "white", 1: "black"}
    batch = prepared.task.collate(list(prepared.splits.train))
    assert (batch["pixel_values"].mean((1, 2, 3)) < 0).tolist() == batch["labels"].bool().tolist()


def test_streaming_reads_only_the_required_records(job, dataset):
    dataset_flags = {"train_file": None, "dataset_name": dataset, "dataset_config_name": "large", "streaming": True}
    prepared = job(**dataset_flags, max_steps=10)
    assert 40 <= len(prepared.splits.train) < 45
    assert (
        format_examples(prepared)
        == format_examples(job(**dataset_flags, max_steps=10))
        != format_examples(job(**dataset_flags, max_steps=10, seed=1))
    )
    with pytest.raises(UserError, match="--streaming requires --max_steps"):
        job(**dataset_flags, max_steps=None)


def test_memory_use_is_nearly_constant_in_the_record_count(job, tmp_path):
    def measure_peak_memory(count):
        records = [{"prompt": f"{index} " + "word " * 20, "completion": "word " * 20} for index in range(count)]
        file = tiny.write_records(tmp_path / "a.jsonl", records)
        tracemalloc.start()
        try:
            job(train_file=file)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    job()
    # Keeping the text in memory would take 200 bytes per record, and its tokens 1,600 more.
    assert measure_peak_memory(6000) - measure_peak_memory(600) < 5400 * 100


def test_column_with_nearly_one_class_per_record_is_rejected(job, tmp_path):
    records = [{"text": f"text {index}", "label": f"title {index % 50}"} for index in range(60)]
    file = tiny.write_records(tmp_path / "a.csv", records)
    with pytest.raises(UserError, match=r"a\.csv: .*50 distinct values in 60 records.*--label_column"):
        job("bert", train_file=file)
    assert job("bert", train_file=file, task="sequence_classification").task.config.num_labels == 50


@pytest.mark.parametrize(
    ("model", "valid", "invalid", "flag"),
    [
        ("llama", {"prompt": "a", "completion": "b"}, {"prompt": ""}, {"prompt_column": "prompt"}),
        (
            "llama",
            {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]},
            {"messages": [{"role": "user", "content": " "}, {"role": "assistant", "content": "b"}]},
            {"messages_column": "messages"},
        ),
        ("bert", {"question": "a", "context": "b", "answer": "b"}, {"answer": "c"}, {"answers_column": "answer"}),
    ],
)
def test_majority_of_invalid_inputs_requires_an_explicit_column(job, tmp_path, model, valid, invalid, flag):
    file = tiny.write_records(tmp_path / "a.jsonl", [valid] * 3 + [valid | invalid] * 20)
    with pytest.raises(UserError, match=rf"Only 3 records .* 20 dropped because .*line 4.*--{next(iter(flag))}"):
        job(model, train_file=file, validation_file=file)
    assert len(job(model, train_file=file, validation_file=file, **flag).splits.train) == 3
