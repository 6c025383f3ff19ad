import json

import pytest
from huggingface_hub import ModelCard

from linsys_hf._shared.cards import merge_card


def make_card(text, **metadata):
    return f"---\n{json.dumps(metadata)}\n---\n{text}\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_card_is_regenerated_and_keeps_user_edits(newline):
    first = merge_card(make_card("First.", base_model="a/b", pipeline_tag="fill-mask", tags=["generated"]))
    first = first.replace("tags:", "license: mit\ntags:\n- user").replace("\n", newline)
    second = make_card("Second.", base_model="c/d", tags=["generated"])
    unedited, edited = (ModelCard(merge_card(second, old)) for old in (first, first.replace("First", "Edited")))
    assert (unedited.text.split()[0], edited.text.split()[0]) == ("Second.", "Edited.")
    for card in (unedited, edited):
        assert card.data.to_dict() == {"license": "mit", "tags": ["user", "generated"], "base_model": "c/d"}


def test_card_with_invalid_metadata_is_unchanged():
    assert merge_card(make_card("New."), "---\na: [\n---\nEdited.") == "---\na: [\n---\nEdited."
