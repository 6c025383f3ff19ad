"""Assigning columns to roles, and selecting the task from the columns and the model."""

from collections.abc import Collection, Sequence

from transformers import PreTrainedConfig

from kuramoto_hf.data.records import normalize_name
from kuramoto_hf.data.source import Source
from kuramoto_hf.preprocessing.arguments import DataArguments
from kuramoto_hf.tasks.base import Columns, Task, TaskDetectionContext
from kuramoto_hf.tasks.classes import LABEL_COLUMN
from kuramoto_hf.tasks.generation import PREFERENCE_ADVICE
from kuramoto_hf.tasks.registry import ROLES, TASKS
from linsys_hf._shared.errors import UserError

DEFAULT_NAMES = {
    name for task in TASKS for spec in task.roles.values() for names in spec.default_columns for name in names
}
# The roles that a line of a text file can fill for prediction.
LINE_ROLES = "text", "prompt", "tokens", "image"
# Column names that identify the data of tasks that this command does not have.
UNSUPPORTED_TASKS = {
    "audio speech": "speech or audio (see scripts/recipes/whisper.py)",
    "video": "video",
    "objects bbox bboxes boxes": "object detection",
    "annotation mask segmentation": "image segmentation",
    "choices options endings ending0 mc1_targets": "multiple choice",
    "anchor positive negative": "sentence embeddings (see scripts/recipes/embeddings.py)",
    "caption captions": "image captioning",
}


def get_explicit_columns(arguments: DataArguments) -> Columns:
    """Return the columns that --ROLE_column flags select."""
    flags = {role: getattr(arguments, f"{role}_column") for role in ROLES}
    return {role: [names] if isinstance(names, str) else names for role, names in flags.items() if names}


def get_known_names(arguments: DataArguments) -> set[str]:
    """Return the normalized default and explicit column names."""
    return DEFAULT_NAMES | {
        normalize_name(name) for names in get_explicit_columns(arguments).values() for name in names
    }


def _describe_columns(source: Source) -> str:
    """List the columns, with advice if they may be the first data row of a table without a header."""
    description = f"Its columns are: {source.format_columns()}."
    is_table = any(suffix in source.name.lower() for suffix in (".csv", ".tsv", ".xlsx"))
    if not is_table or {normalize_name(name) for name in source.columns} <= DEFAULT_NAMES:
        return description
    return f"{description} If the table has no header, pass --column_names, as in --column_names text label."


def build_missing_column_error(source: Source, role: str, names: list[str]) -> UserError:
    missing = [name for name in names if not source.find_column(name)] or names
    return UserError(f"{source.name} has no column {missing[0]!r} (--{role}_column). {_describe_columns(source)}")


def _resolve_explicit_columns(arguments: DataArguments, source: Source, optional_role: str | None) -> Columns:
    columns = {}
    for role, names in get_explicit_columns(arguments).items():
        if len(matches := list(filter(None, map(source.find_column, names)))) == len(names):
            columns[role] = matches
        elif role != optional_role:
            raise build_missing_column_error(source, role, names)
    selected = [name for names in columns.values() for name in names]
    if len(set(selected)) < len(selected):
        raise UserError(f"The flags select a column of {source.name} twice: {columns}.")
    return columns


def match_columns(
    task_class: type[Task],
    arguments: DataArguments,
    source: Source,
    *,
    labelled: bool = True,
    saved_columns: Columns | None = None,
    fixed_roles: Collection[str] = (),
) -> Columns:
    """Assign columns of `source` to the roles of `task_class`: by flag, else `saved_columns`, else by default name.

    Default names may extend the saved columns of a role, as `input` extends `instruction`, unless the role is in
    `fixed_roles`.
    """
    first_role, saved_columns = next(iter(task_class.roles)), saved_columns or {}
    if source.is_plain_text and not labelled and first_role in LINE_ROLES:
        return {first_role: ["text"]}
    explicit = _resolve_explicit_columns(arguments, source, None if labelled else task_class.target)
    ignored = set(map(source.find_column, arguments.ignore_columns or ()))
    columns = dict(explicit)

    def find_available(role: str, names: list[str]) -> list[str]:
        taken = ignored | {name for other, selected in columns.items() if other != role for name in selected}
        matches = [column for name in names if (column := source.find_column(name)) and column not in taken]
        return matches if len(matches) == len(names) else []

    for role, names in saved_columns.items():
        if role not in columns and (matches := find_available(role, names)):
            columns[role] = matches
    for role, spec in task_class.roles.items():
        if role in explicit or (role in fixed_roles and any(map(source.find_column, saved_columns.get(role, ())))):
            continue
        annotated = [source.annotated_columns] if spec.is_annotation and len(source.annotated_columns) == 1 else []
        matches = next(filter(None, (find_available(role, names) for names in annotated + spec.default_columns)), [])
        if set(columns.get(role, ())) < set(matches):
            columns[role] = matches
    return {role: columns[role] for role in task_class.roles if role in columns}


def find_missing_roles(task_class: type[Task], columns: Columns, *, labelled: bool) -> list[str]:
    """Prediction does not require the target, unless it is also the input, as `messages` is."""
    required = [role for role, spec in task_class.roles.items() if not spec.optional]
    if not labelled and len(required) > 1:
        required = [role for role in required if role != task_class.target]
    return [role for role in required if role not in columns]


def select_task(
    task_classes: Sequence[type[Task]],
    arguments: DataArguments,
    source: Source,
    config: PreTrainedConfig,
    *,
    labelled: bool = True,
    saved_columns: Columns | None = None,
) -> tuple[type[Task], Columns]:
    """Return the first of `task_classes` that finds its columns in `source` and accepts them, with those columns."""
    explicit = get_explicit_columns(arguments)
    task_classes = [
        task for task in task_classes if arguments.task in ("auto", task.name) and explicit.keys() <= task.roles.keys()
    ]
    if not task_classes:
        flags = " and ".join(f"--{role}_column" for role in explicit) or "these flags"
        raise UserError(f"No task for this model takes {flags} (--task is {arguments.task}).")
    candidates = [
        (task, columns)
        for task in task_classes
        for columns in [match_columns(task, arguments, source, labelled=labelled, saved_columns=saved_columns)]
        if not find_missing_roles(task, columns, labelled=labelled)
    ]
    has_one_name = len({task.name for task in task_classes}) == 1
    for task, columns in candidates:
        # `accepts` often depends on the target, which records for prediction may lack.
        if has_one_name and len(candidates) == 1:
            return task, columns
        context = TaskDetectionContext(config, arguments, columns, source)
        if task.accepts(context) and (has_one_name or "label" in explicit or not _is_label_metadata(task, context)):
            return task, columns
    if has_one_name and candidates:
        return candidates[-1]
    raise UserError(_explain_no_task(task_classes, TaskDetectionContext(config, arguments, {}, source), labelled))


def _is_label_metadata(task_class: type[Task], context: TaskDetectionContext) -> bool:
    """A corpus for language modelling often has a `score` or `tags` column that is not a target."""
    if not context.is_causal_lm or context.columns.keys() != {"text", "label"}:
        return False
    column = context.columns["label"][0]
    if normalize_name(column) in ("label", "labels") or column in context.source.annotated_columns:
        return False
    if normalize_name(column) in LABEL_COLUMN.default_names.split():
        raise UserError(
            f"{context.source.name} has text and a column {column!r}. Pass --task causal_lm to model the text, "
            f"or --task {task_class.name} to predict {column!r}."
        )
    return True


def _explain_no_task(task_classes: Sequence[type[Task]], context: TaskDetectionContext, labelled: bool) -> str:
    source, config = context.source, context.config
    present = {normalize_name(name) for name in source.columns}
    if {"chosen", "rejected"} <= present:
        return f"{source.name} has the columns {source.format_columns()}. {PREFERENCE_ADVICE}."
    for names, description in UNSUPPORTED_TASKS.items():
        if present & set(names.split()):
            return (
                f"{source.name} looks like data for {description}, which is not a task of this command. "
                f"{_describe_columns(source)}"
            )
    is_vision_model = not hasattr(config.get_text_config(), "vocab_size")
    suitable = [
        task
        for task in task_classes
        if ("image" in task.roles) == is_vision_model
        and (task.has_head or (not context.is_encoder and (task.name == "seq2seq") == config.is_encoder_decoder))
    ] or task_classes
    flags = (
        " and ".join(f"--{role}_column" for role in find_missing_roles(task, {}, labelled=labelled))
        for task in suitable[::-1]
    )
    is_masked_lm = context.is_encoder and present == {"text"}
    return (
        f"Cannot infer which columns of {source.name} to use for a {config.model_type} model. "
        f"{_describe_columns(source)}{' Masked language modelling is not a task of this command.' * is_masked_lm} "
        f"Pass {'; or '.join(dict.fromkeys(flags))}."
    )
