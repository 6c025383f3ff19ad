"""Each package imports only from those before it in `ORDER`, directly or indirectly."""

import ast
import graphlib
import sys

import pytest

from tests.conftest import ROOT

LINSYS_PACKAGES = "_shared task modeling basin training cli"
KURAMOTO_PACKAGES = (
    "ops modeling storage hub tuner analysis "
    "data tasks preprocessing runtime inference training comparison cli finetune"
)
ORDER = [
    *(f"linsys_hf.{name}" for name in LINSYS_PACKAGES.split()),
    *(f"kuramoto_hf.{name}" for name in KURAMOTO_PACKAGES.split()),
]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("linsys_hf", "kuramoto_hf")
    for path in (ROOT / package).rglob("*.py")
}


def find_imports(module):
    """Return all that a module imports, also within functions."""
    imports = set()
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            imports |= {each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            imports |= {name if (name := f"{node.module}.{each.name}") in FILES else node.module for each in node.names}
    return imports


def get_package(module):
    return ".".join(module.split(".")[:2])


GRAPH = {module: find_imports(module) for module in FILES}


def find_dependencies(*prefixes):
    """Return the transitive imports of the modules that begin with one of `prefixes`."""
    pending, dependencies = [module for module in GRAPH if module.startswith(prefixes)], set()
    assert pending
    while pending:
        new = GRAPH.get(pending.pop(), set()) - dependencies
        dependencies |= new
        pending += new
    return dependencies


@pytest.mark.parametrize("package", ORDER)
def test_imports_run_one_way(package):
    imported = {get_package(module) for module in find_dependencies(package) & FILES.keys()}
    assert imported - set(ORDER[: ORDER.index(package) + 1]) == set()


def test_every_package_is_ordered_and_no_module_is_in_a_cycle():
    assert {get_package(module) for module in GRAPH if "." in module} == set(ORDER)
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) >= GRAPH.keys()


def test_blocks_depend_only_on_torch_and_transformers():
    libraries = {module.partition(".")[0] for module in find_dependencies("kuramoto_hf.modeling") - FILES.keys()}
    # accelerate is imported only for weights that it has offloaded.
    assert libraries - sys.stdlib_module_names == {"torch", "transformers", "accelerate"}


def test_reference_equations_depend_only_on_torch():
    modules = (f"kuramoto_hf.ops.{name}" for name in ("reference", "solver", "entities"))
    libraries = {module.partition(".")[0] for module in find_dependencies(*modules) - FILES.keys()}
    assert libraries - sys.stdlib_module_names == {"torch"}


def test_data_does_not_depend_on_models():
    packages = {get_package(module) for module in find_dependencies("kuramoto_hf.data") & FILES.keys()}
    assert packages <= {"kuramoto_hf.data", "linsys_hf._shared"}


def test_basin_maps_do_not_depend_on_linear_systems():
    modules = [f"linsys_hf.basin.{name}" for name in ("maps", "field", "any_system", "plots")]
    assert not [name for name in find_dependencies(*modules) if name.startswith("linsys_hf.task")]
