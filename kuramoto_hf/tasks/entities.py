"""Extracting entities from word tags in any tagging scheme."""

import re
from collections.abc import Collection, Sequence

TagScheme = dict[str, tuple[str, str] | None]
"""Maps each tag to its position (B, I, E or S) and its entity type, or to `None` if it is outside entities."""

POSITIONS = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S"}
_POSITION = rf"(?P<position>[{''.join(POSITIONS)}])"
_PREFIXED, _SUFFIXED, _BARE = (
    re.compile(pattern, re.IGNORECASE)
    for pattern in (rf"{_POSITION}[-_](?P<type>.+)", rf"(?P<type>.+)[-_]{_POSITION}", rf"{_POSITION}(?P<type>)")
)


def detect_scheme(tags: Collection[str], most_frequent_tag: str) -> TagScheme | None:
    """Return `None` if `tags` do not encode entities, like parts of speech or integers."""
    for pattern in _PREFIXED, _SUFFIXED, _BARE:
        matches = {tag: match for tag in tags if (match := pattern.fullmatch(tag))}
        positions = {match["position"].upper() for match in matches.values()}
        others = [tag for tag in tags if tag not in matches]
        # Suffixes and single letters also occur in tags such as VITAMIN_B, so they need more evidence.
        if positions & {"B", "I", "S", "U"} if pattern is _PREFIXED else "B" in positions and len(others) <= 1:
            break
    else:
        if most_frequent_tag.upper() != "O":  # O is also a part of speech in some tag sets.
            return None
        matches, others = {}, list(tags)
    scheme: TagScheme = {tag: (POSITIONS[match["position"].upper()], match["type"]) for tag, match in matches.items()}
    return scheme | {tag: None if len(others) == 1 or tag.upper() == "O" else ("I", tag) for tag in others}


def extract_entities(tags: Sequence[str], scheme: TagScheme) -> list[tuple[int, int, str]]:
    """Return `(start, stop, type)` for each entity. As in IOB1, an entity may start with an inside tag."""
    entities: list[tuple[int, int, str]] = []
    open_type = None
    for index, tag in enumerate(tags):
        if (parsed := scheme[tag]) is None:
            open_type = None
            continue
        position, entity_type = parsed
        start = entities.pop()[0] if position in "IE" and entity_type == open_type else index
        entities.append((start, index + 1, entity_type))
        open_type = entity_type if position in "BI" else None
    return entities
