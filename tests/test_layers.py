"""Imports point down only, and importing the package starts nothing."""

import ast
from pathlib import Path

import jaxdist as jd
from tests.processes.jobs import run_fresh

PACKAGE = Path(jd.__file__).parent
# From the bottom up. Names on one line may not import each other.
LAYERS = [
    "_trees _checks _host",
    "_flax _jaxprs _collectives _runtime",
    "averaging compression _plans _loss",
    "_transforms _pipeline",
    "_training",
    "_checkpoints _inspect",
    "_config",
    "__init__",
    "_demo",
    "_cli",
    "__main__",
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names.split()}
STRANGERS = {"_collectives": {"optax"}, "_plans": {"optax"}, "_pipeline": {"optax"}, "_transforms": {"_plans", "_flax"}}


def imports():
    """Pairs of a layer and a module that it imports."""
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((layer, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((layer, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_point_down():
    for layer, module in imports():
        package, name, *_ = *module.split("."), "__init__"
        assert (name if package == "jaxdist" else package) not in STRANGERS.get(layer, ()), (layer, module)
        assert package == "jaxdist" or name != "_src", (layer, module)
        if package == "jaxdist" and name != layer and (layer, name) != ("_training", "_inspect"):  # Trainer.report
            assert HEIGHT[name] < HEIGHT[layer], (layer, module)


def test_importing_loads_nothing_heavy_and_starts_no_back_end():
    printed = run_fresh("""
        import sys, jax, optax
        before = set(sys.modules)
        import jaxdist
        assert not {"flax", "orbax", "rich", "yaml"} & (set(sys.modules) - before)
        jaxdist.simulate_devices(3)
        print(jax.device_count())
    """)
    assert printed == ["3"]
