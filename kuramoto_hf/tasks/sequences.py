"""Classification of a text or a pair of texts."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import pyarrow as pa
from transformers import AutoModelForSequenceClassification

from kuramoto_hf.data.records import Cells, InvalidRecordError, PreprocessingStats, Record, iter_batches, to_text
from kuramoto_hf.tasks.base import INTEGER_LIST, ColumnSpec, build_example, register
from kuramoto_hf.tasks.classes import LABEL_COLUMN, Classification
from kuramoto_hf.tasks.text import TextHeadTask, build_text_key
from linsys_hf._shared.errors import UserError

TEXT_COLUMN = ColumnSpec(
    "text+text_pair text question+sentence sentence sentence1+sentence2 premise+hypothesis question1+question2 "
    "text1+text2 text_a+text_b content",
    "Plain text, or the text to classify (two columns for sentence pairs).",
    multiple=True,
)
TEXT_FEATURES = {"input_ids": INTEGER_LIST, "token_type_ids": INTEGER_LIST}


class SequenceTask(TextHeadTask):
    """One prediction for a whole text or pair of texts."""

    auto_class = AutoModelForSequenceClassification
    pipeline_tag = "text-classification"
    conflicts: ClassVar = {"text2 sentence2 hypothesis question": "To use both texts, pass both to --text_column"}

    @abstractmethod
    def parse_label(self, cells: Cells) -> Any:
        """Return the reference, or `None` if the record is unlabelled."""

    @abstractmethod
    def encode_label(self, record: Record) -> Any:
        """Convert the record's reference to the `labels` feature."""

    def format_label(self, label: Any) -> str:
        return self.config.id2label[label]

    def configure(self) -> None:
        super().configure()
        if len(self.columns["text"]) > 2:
            raise UserError(f"--text_column takes one column, or two for sentence pairs, not {self.columns['text']}.")

    def read(self, cells: Cells) -> Record:
        texts = [to_text(cell) for cell in cells.get_all("text")]
        if len(texts) != len(self.columns["text"]):
            raise UserError(f"found {len(texts)} text column(s), but training used {self.columns['text']}.")
        if not all(map(str.strip, texts)):
            raise InvalidRecordError(cells.describe_missing("text"), "text")
        text, pair = texts[0], "".join(texts[1:])
        return {
            "text": text,
            "text_pair": pair,
            "reference": self.parse_label(cells),
            "key": build_text_key(text, pair),
        }

    def encode(self, records: Iterable[Record], stats: PreprocessingStats) -> Iterator[Record]:
        names = ("text", "text_pair")[: len(self.columns["text"])]
        for batch in iter_batches(records):
            encoding, truncated = self.tokenize_truncated(*([record[name] for record in batch] for name in names))
            for index, (record, ids) in enumerate(zip(batch, encoding["input_ids"], strict=True)):
                if not ids:
                    stats.add_note(
                        "dropped because the text has no tokens", record["location"], "dropped_without_target"
                    )
                    continue
                if truncated[index]:
                    self.count_truncation(record, stats)
                type_ids = encoding["token_type_ids"][index] if "token_type_ids" in encoding else []
                yield build_example(record, input_ids=ids, token_type_ids=type_ids, labels=self.encode_label(record))

    def show(self, example: Record) -> str:
        return f"{self.decode_tokens(example['input_ids'])} -> [[{self.format_label(example['labels'])}]]"


@register
class SequenceClassification(Classification, SequenceTask):
    name, priority = "sequence_classification", 10
    roles: ClassVar = {"text": TEXT_COLUMN, "label": LABEL_COLUMN}
    example_features: ClassVar = TEXT_FEATURES | {"labels": pa.int64()}
