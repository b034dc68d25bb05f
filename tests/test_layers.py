"""Imports point down only, all are declared, and importing the package starts nothing."""

import ast
import graphlib
import re
import sys
import tomllib
from pathlib import Path

import jaxdist as jd

PACKAGE = Path(jd.__file__).parent
# From the bottom up. Names on one line may not import each other.
LAYERS = [
    "_common",
    "_collectives _runtime",
    "averaging compression",
    "_transforms _analysis",
    "_plans",
    "_kernels",
    "_passes",
    "_execution _pretrained",
    "_pipeline _torch",
    "_report",
    "_training",
    "_checkpoints _verify _search",
    "_config",
    "__init__",
    "_demo _check",
    "_cli",
    "__main__",
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names.split()}
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported_by(module):
    """The dotted names that a module imports anywhere, also in functions and for type checking."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(name):
    return [*name.split("."), "__init__"][1]


IMPORTS = [(module, name) for module in MODULES for name in imported_by(module)]
OWN_IMPORTS = [(module, name) for module, name in IMPORTS if name.partition(".")[0] == "jaxdist"]


def test_imports_point_down():
    pairs = {(layer_of(module), layer_of(name)) for module, name in OWN_IMPORTS}
    assert [(upper, lower) for upper, lower in pairs if upper != lower and HEIGHT[lower] >= HEIGHT[upper]] == []


def test_no_module_imports_itself_by_way_of_others():
    graph = {module: set() for module in MODULES}
    for module, name in OWN_IMPORTS:
        graph[module].add(name if name in MODULES else name.rpartition(".")[0])
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_only_the_transformations_know_their_states():
    users = {(module, name) for module, name in OWN_IMPORTS if layer_of(module) not in ("_transforms", "compression")}
    states = r"jaxdist\._(transforms|collectives)\..*(State|Window)"
    assert [(module, name) for module, name in users if re.fullmatch(states, name)] == []


def test_what_is_imported_is_declared_and_public():
    requirements = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]["dependencies"]
    import_names = {"huggingface-hub": "huggingface_hub", "orbax-checkpoint": "orbax", "pyyaml": "yaml"}
    declared = {import_names.get(name, name) for name in (re.match(r"[\w-]+", line)[0] for line in requirements)}
    optional = {"torch", "torchax", "transformers"}
    imported = {name.partition(".")[0] for _, name in IMPORTS} - sys.stdlib_module_names - {"jaxdist"}
    assert imported == declared | optional and optional.isdisjoint(sys.modules)
    assert [name for _, name in IMPORTS if "._src" in name] == []
