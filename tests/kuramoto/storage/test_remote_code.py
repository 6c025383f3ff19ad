"""Remote code is frozen in every published repo, so it may rely only on public library APIs."""

import ast
import importlib.metadata
import sys

import pytest

from linsys_hf._shared import remote_code
from linsys_hf._shared.remote_code import BundleError, bundle_modules

ENTRY_MODULES = ["kuramoto_hf.storage.remote", "kuramoto_hf.storage.standalone"]
# All are dependencies of transformers, except torch, and accelerate, which is optional.
LIBRARIES = {"accelerate", "filelock", "huggingface_hub", "numpy", "safetensors", "torch", "transformers", "yaml"}


@pytest.fixture
def bundle_sources(tmp_path, monkeypatch):
    monkeypatch.setattr(remote_code, "SOURCE_ROOT", tmp_path)
    (tmp_path / "kuramoto_hf").mkdir()

    def bundle(entry, library="import os.path\nLIMIT = 3\ndef double(x):\n    return 2 * x\n"):
        (tmp_path / "kuramoto_hf/entry.py").write_text(entry)
        (tmp_path / "kuramoto_hf/library.py").write_text(library)
        return bundle_modules.__wrapped__("kuramoto_hf.entry")

    return bundle


def test_bundle_runs_without_the_package(bundle_sources):
    entry = '''"""
from kuramoto_hf.library import example_in_a_docstring
"""
import os
from kuramoto_hf.library import (
    LIMIT,  # (a comment)
    double,
)
result = [double(LIMIT) for _ in os.sep], __doc__
'''
    code = bundle_sources(entry)
    exec(code, namespace := {})
    assert namespace["result"][0] == [6]
    assert code.count("from kuramoto_hf") == 1


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("from kuramoto_hf.library import double as twice", "without an alias"),
        ("import kuramoto_hf.library", "without an alias"),
        ("from .library import double", "without an alias"),
        ("def run():\n    from kuramoto_hf.library import double", "at the top level"),
        ("from kuramoto_hf import library", "not a module file"),
        ("from kuramoto_hf.library import *", "does not define"),
        ("from kuramoto_hf.library import triple", "does not define"),
        ("from kuramoto_hf.library import double\nLIMIT = 4", "LIMIT refers to both"),
        ("from kuramoto_hf.library import double\nif True:\n    LIMIT = 4", "LIMIT refers to both"),
        ("from kuramoto_hf.library import double\nimport sys as os", "os refers to both"),
        ("def filter():\n    pass", "builtins.filter"),
        ("from kuramoto_hf.library import double\ndef run():\n    return LIMIT", "undefined names.*LIMIT"),
        ("class Model:\n    def run(self):\n        return missing", "undefined names.*missing"),
        ("from kuramoto_hf.entry import run", "Circular import"),
    ],
)
def test_constructs_that_bundling_would_break_are_rejected(bundle_sources, entry, message):
    with pytest.raises(BundleError, match=message):
        bundle_sources(entry)


@pytest.mark.parametrize("entry_module", ENTRY_MODULES)
def test_old_transformers_fails_with_the_minimum_version(entry_module, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "5.0.0")
    with pytest.raises(ImportError, match=r"transformers>=5\.\d+ is required.*found transformers==5\.0\.0"):
        exec(bundle_modules(entry_module), {})


@pytest.mark.parametrize("entry_module", ENTRY_MODULES)
def test_remote_code_imports_only_public_names_of_required_libraries(entry_module):
    nodes = list(ast.walk(ast.parse(bundle_modules(entry_module))))
    modules = {a.name for n in nodes if isinstance(n, ast.Import) for a in n.names}
    imported = modules | {f"{n.module}.{a.name}" for n in nodes if isinstance(n, ast.ImportFrom) for a in n.names}
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names <= LIBRARIES
    assert [name for name in imported if "._" in name or name.endswith("HfApi")] == []


@pytest.mark.parametrize("entry_module", ENTRY_MODULES)
def test_remote_code_reads_no_private_attribute_of_another_object(entry_module):
    attributes = [node for node in ast.walk(ast.parse(bundle_modules(entry_module))) if isinstance(node, ast.Attribute)]
    private = [node for node in attributes if node.attr.startswith("_") and not node.attr.endswith("__")]
    foreign = [node for node in private if ast.unparse(node.value) not in ("self", "super()")]
    # Named tuples document the first three, and transformers documents the last for custom models.
    assert {node.attr for node in foreign} <= {"_asdict", "_fields", "_replace", "_attn_implementation"}
