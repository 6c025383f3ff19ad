"""Finding the checkpoint that a base model was loaded from, and the weights that differ from it."""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from kuramoto_hf.storage.backbone import find_missing_backbone_keys, load_with_report
from kuramoto_hf.storage.config import BASE_LOAD_OPTIONS, BaseInfo
from kuramoto_hf.storage.files import MODEL_CONFIG_NAME, CheckpointLocation, read_json
from kuramoto_hf.storage.fingerprint import Fingerprint, compute_digest, format_shape, is_float, is_readable
from kuramoto_hf.storage.loading import get_class_name
from kuramoto_hf.storage.state import attach_state, get_state
from kuramoto_hf.storage.weights import (
    format_summary,
    get_named_tensors,
    materialize_offloaded_tensor,
    select_base_tensors,
)
from kuramoto_hf.tuner.compat import list_auto_classes, was_loaded

logger = logging.getLogger(__name__)


def _list_weight_files(location: CheckpointLocation) -> list[Path]:
    variant = f".{location.options['variant']}" if "variant" in location.options else ""
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin"), ("model", "pt")):
        if (path := location.directory / f"{stem}{variant}.{suffix}").is_file():
            return [path]
        if (index := location.directory / f"{stem}.{suffix}.index{variant}.json").is_file():
            shards = {location.directory / name for name in read_json(index)["weight_map"].values()}
            return sorted(shards) if all(shard.is_file() for shard in shards) else []
    return []


def _iter_stored_tensors(location: CheckpointLocation) -> Iterator[tuple[str, Tensor]]:
    for path in _list_weight_files(location):
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                yield from ((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118
        else:
            yield from (item for item in load_state_dict(str(path)).items() if isinstance(item[1], Tensor))


def _get_cache_directory(repo_id: str, cache_dir: Any = None) -> Path | None:
    try:
        directory_name = repo_folder_name(repo_id=repo_id, repo_type="model")
    except HFValidationError:
        return None
    return Path(cache_dir or constants.HF_HUB_CACHE, directory_name).expanduser()


def _resolve_commit(cache_directory: Path, revision: str) -> str:
    ref = cache_directory / "refs" / revision
    return ref.read_text().strip() if ref.is_file() else revision


def record_location(model: nn.Module, name: str, options: dict[str, Any]) -> None:
    """Record what `from_pretrained(name, **options)` has just read, since transformers keeps only the name."""
    load_options = {key: str(options[key]) for key in BASE_LOAD_OPTIONS if options.get(key)}
    if Path(name).is_dir():
        attach_state(model).location = CheckpointLocation(name, Path(name).resolve(), None, load_options)
    elif cache_directory := _get_cache_directory(name, options.get("cache_dir")):
        revision = options.get("revision") or "main"
        commit = _resolve_commit(cache_directory, getattr(revision, "resolved", revision))
        if (root := cache_directory / "snapshots" / commit).is_dir():
            attach_state(model).location = CheckpointLocation(name, root, commit, load_options)


def _list_candidate_locations(name: str) -> list[CheckpointLocation]:
    """List the checkpoints, most likely first, of a model that was loaded before this package was imported."""
    commits: dict[Path, str | None] = {}
    if Path(name).is_dir():
        commits = {Path(name).resolve(): None}
    elif cache_directory := _get_cache_directory(name):
        main_commit = _resolve_commit(cache_directory, "main")
        snapshots = sorted(cache_directory.glob("snapshots/*"), key=lambda root: root.name != main_commit)
        commits = {root: root.name for root in snapshots}
    roots = [CheckpointLocation(name, root, commit, {}) for root, commit in commits.items()]
    nested = [r._replace(options={"subfolder": path.name}) for r in roots for path in sorted(r.root.glob("*/"))]
    return list(filter(_list_weight_files, roots)) or list(filter(_list_weight_files, nested))


def _find_edited_keys(
    location: CheckpointLocation, tensors: dict[str, Tensor], fingerprints: dict[str, Any]
) -> list[str]:
    """Return the keys of the `tensors` whose values differ from the checkpoint's.

    A tensor that loading renamed is matched by its checksum. One that loading fused from several tensors has no
    counterpart of its shape, and counts as unchanged.
    """
    checksums = {
        k: (f.shape, f.dtype, f.digests[f.dtype]) for k, f in fingerprints.items() if f and is_float(tensors[k])
    }
    layouts = {(shape, dtype) for shape, dtype, _ in checksums.values()}
    stored = [
        (key, (shape, dtype, compute_digest(tensor, dtype)))
        for key, tensor in (_iter_stored_tensors(location) if layouts else ())
        for shape, dtype in layouts
        if is_float(tensor) and shape == format_shape(tensor)
    ]
    actual_counts = Counter({id(tensors[key]): checksum for key, checksum in checksums.items()}.values())
    stored_counts = Counter(checksum for _, checksum in stored)
    unmatched, unused_shapes = actual_counts - stored_counts, {shape for shape, *_ in stored_counts - actual_counts}
    stored_digests = {(key, shape, dtype): digest for key, (shape, dtype, digest) in stored}
    return [
        key
        for key, (shape, dtype, digest) in checksums.items()
        if stored_digests.get((key, shape, dtype), digest) != digest
        or ((shape, dtype, digest) in unmatched and shape in unused_shapes)
    ]


def _find_location(
    model: nn.Module, name: str, tensors: dict[str, Tensor], fingerprints: dict[str, Any]
) -> tuple[CheckpointLocation | None, list[str]]:
    """Return the checkpoint that `model` was loaded from, and the keys of the tensors that were edited since."""
    if (recorded := get_state(model).location) and recorded.name == name:
        return recorded, _find_edited_keys(recorded, tensors, fingerprints)
    matches, candidates = [], _list_candidate_locations(name)
    for location in candidates:
        if not (edited := _find_edited_keys(location, tensors, fingerprints)):
            return location, []
        if 2 * sum(tensors[key].numel() for key in edited) < sum(tensor.numel() for tensor in tensors.values()):
            matches.append((location, edited))
    if candidates and not matches:
        logger.warning("This model's weights differ from %s. Keep them: loading the adapter will need base=.", name)
    return min(matches, key=lambda match: len(match[1]), default=(None, []))


def _find_new_keys(model: Any, location: CheckpointLocation | None, tensors: dict[str, Tensor]) -> list[str]:
    """Return the keys of the parameters that `from_pretrained` initialized randomly."""
    parameters = {k: t for k, t in tensors.items() if isinstance(t, nn.Parameter) and is_float(t)}
    parameters = {k: t for k, t in parameters.items() if t.is_meta or is_readable(t)}
    if all(tensor.is_meta for tensor in parameters.values()):
        return []
    unflagged = [key for key, tensor in parameters.items() if not was_loaded(tensor)]
    has_flags = len(unflagged) < len(parameters) and not any(parameters[key].is_meta for key in unflagged)
    is_transformers_model = isinstance(model, PreTrainedModel)
    # A backbone parameter also lacks the flag if the user has replaced it.
    uncertain = find_missing_backbone_keys(model, unflagged, ()) if has_flags and is_transformers_model else unflagged
    is_standard = location and any(path.suffix != ".pt" for path in _list_weight_files(location))
    if not (uncertain and location and is_standard and is_transformers_model) or getattr(model, "is_quantized", False):
        return unflagged if has_flags else []
    # Loading the checkpoint again on the meta device reports what it lacks, without reading any values.
    options = {"config": model.config, "device_map": "meta", "use_kernels": False, **location.options}
    present = set(uncertain) - load_with_report(type(model), str(location.root), options)[1]
    return [key for key in unflagged if key not in present]


def _find_resized_keys(model: Any, location: CheckpointLocation | None, tensors: dict[str, Tensor]) -> list[str]:
    if not (location and (location.directory / MODEL_CONFIG_NAME).is_file() and isinstance(model, PreTrainedModel)):
        return []
    stored = read_json(location.directory / MODEL_CONFIG_NAME)
    stored_size = (stored.get("text_config") or stored).get("vocab_size")
    size = getattr(model.config.get_text_config(), "vocab_size", None)
    return [] if stored_size in (None, size) else [k for k, tensor in tensors.items() if tensor.shape[:1] == (size,)]


def get_base_name(model: nn.Module) -> str | None:
    """Return the base model's repo name or absolute directory. A model from a single file has no name."""
    name = str(getattr(model, "name_or_path", "") or "")
    if (recorded := get_state(model).location) and recorded.name == name:
        return name if recorded.commit else str(recorded.root)
    if name and Path(name).is_dir():
        return str(Path(name).resolve())
    return name if _get_cache_directory(name) and not Path(name).exists() else None


def describe_base(model: nn.Module) -> tuple[str | None, str | None, BaseInfo]:
    """Return the base model's name, its commit, and the `BaseInfo` that is saved with an adapter."""
    persistent_ids = set(map(id, model.state_dict(keep_vars=True).values()))
    tensors = select_base_tensors(get_named_tensors(model))
    tensors = {key: t for key, t in tensors.items() if isinstance(t, nn.Parameter) or id(t) in persistent_ids}
    fingerprints_by_id = {
        identity: Fingerprint.from_tensor(materialize_offloaded_tensor(model, key, tensors[key]))
        for identity, key in {id(tensor): key for key, tensor in tensors.items()}.items()
    }
    fingerprints = {key: fingerprints_by_id[id(tensor)] for key, tensor in tensors.items()}

    name = get_base_name(model)
    location, edited = _find_location(model, str(model.name_or_path), tensors, fingerprints) if name else (None, [])
    resized = _find_resized_keys(model, location, tensors)
    new = [key for key in _find_new_keys(model, location, tensors) if key not in resized]
    if edited := [key for key in edited if key not in new and key not in resized]:
        logger.warning(
            "These weights differ from %s and will be saved with the adapter: %s.", name, format_summary(edited)
        )
    info = BaseInfo(get_class_name(model), list_auto_classes(model), location.options if location else {}, fingerprints)
    info.own_weights, info.new_weights, info.new_tokens = sorted([*resized, *new, *edited]), new, bool(resized)
    return name, location.commit if location else None, info
