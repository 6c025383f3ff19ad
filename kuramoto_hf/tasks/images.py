"""Image classification."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification

# In some versions the top-level name requires torchvision, although Pillow is sufficient.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from kuramoto_hf.data.records import Cells, InvalidRecordError, PreprocessingStats, Record, to_text
from kuramoto_hf.tasks.base import Batch, ColumnSpec, TaskDetectionContext, build_example, register
from kuramoto_hf.tasks.classes import LABEL_COLUMN, Classification
from linsys_hf._shared.errors import UserError


def _read_bytes(record: Record) -> bytes:
    return record["bytes"] or Path(record["path"]).read_bytes()


def load_image(record: Record) -> Image.Image:
    """Load the image as a viewer displays it: rotated by its EXIF data, in 8-bit RGB, and on a white background."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(_read_bytes(record))))
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@register
class ImageClassification(Classification):
    name, priority = "image_classification", 90
    roles: ClassVar = {
        "image": ColumnSpec("image img file_name", "Images, or their paths relative to the data file."),
        "label": LABEL_COLUMN,
    }
    auto_class, processor_class = AutoModelForImageClassification, AutoImageProcessor
    pipeline_tag = "image-classification"
    # `bytes` is set only for an image that is embedded in a dataset.
    example_features: ClassVar = {"bytes": pa.large_binary(), "path": pa.large_string(), "labels": pa.int64()}

    @classmethod
    def accepts(cls, context: TaskDetectionContext) -> bool:
        return not hasattr(context.config, "vocab_size")

    def read(self, cells: Cells) -> Record:
        cell = cells.get_first("image")
        fields: Record = cell if isinstance(cell, dict) else {"bytes" if isinstance(cell, bytes) else "path": cell}
        content, path = fields.get("bytes"), to_text(fields.get("path")) and fields["path"]
        if not (content or path):
            raise InvalidRecordError(cells.describe_missing("image"), "image")
        record = {"bytes": content, "path": str(path if content else cells.directory / str(path))}
        try:
            # Decoded now, so that a corrupt file is reported before training starts.
            with Image.open(io.BytesIO(content := _read_bytes(record))) as image:
                image.draft("RGB", (8, 8))
                image.load()
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            cause = "unknown image format" if isinstance(error, Image.UnidentifiedImageError) else error
            raise UserError(f"cannot read the image {path}: {cause}") from error
        return record | {"reference": self.parse_label(cells), "key": content}

    def encode(self, records: Iterable[Record], stats: PreprocessingStats) -> Iterator[Record]:
        for record in records:
            yield build_example(record, bytes=record["bytes"], path=record["path"], labels=self.encode_label(record))

    def show(self, example: Record) -> str:
        width, height = load_image(example).size
        return f"{example['path'] or 'image'} ({width} x {height}) -> [[{self.config.id2label[example['labels']]}]]"

    def collate(self, examples: list[Record]) -> Batch:
        inputs = self.processor([load_image(example) for example in examples], return_tensors="pt")
        return dict(inputs) | {"labels": torch.tensor([example["labels"] for example in examples])}
