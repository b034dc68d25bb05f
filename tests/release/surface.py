"""All that a program can be written against: names, parameters, fields and flags.

To add a release, run `python -m tests.release.surface` with that release installed.
"""

import contextlib
import dataclasses
import enum
import importlib.metadata
import inspect
import io
import json
import re
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import jaxdist as jd

# The library's own modules share these, and the manual does not show them.
INTERNAL = {"jaxdist.Trainer.may_accumulate", "StagedLoss.for_stages"}


def parameters(fn):
    """Each parameter's name, kind and default. A default that is no plain value is recorded as its type."""

    def default(x):
        if x is inspect.Parameter.empty:
            return "required"
        return repr(x) if isinstance(x, str | int | float | None) else type(x).__name__

    return [[p.name, p.kind.name, default(p.default)] for p in inspect.signature(fn).parameters.values()]


def members(name, thing):
    """Pairs of a dotted name and its parameters, or None for what is not called."""
    if inspect.ismodule(thing):
        for member in thing.__all__:
            yield from members(f"{name}.{member}", getattr(thing, member))
    elif isinstance(thing, enum.EnumType):
        yield from ((f"{name}.{member.name}={member.value}", None) for member in thing)
    else:
        yield name, parameters(thing)
        fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        for member in [*fields, *dir(thing)] if inspect.isclass(thing) else ():
            value = inspect.getattr_static(thing, member, None)
            is_method = inspect.isfunction(value) or isinstance(value, classmethod)
            if not member.startswith("_"):
                yield f"{name}.{member}", parameters(getattr(thing, member)) if is_method else None


def results():
    """Instances of the classes that the library returns but does not export."""
    plan = jd.data_parallel(devices=jax.devices()[:2])
    trainer = jd.distribute(lambda w, x: (w * x).mean(), optax.chain(jd.all_reduce(), optax.sgd(1.0)), plan)
    report = trainer.report(trainer.init(0.0), np.ones(2))
    staged = jd.staged_loss(abs, abs, abs)
    return report, report.leaves["params"], report.collectives[0], jd.verify(trainer, 0.0, np.ones(2)), staged


def flags(command):
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="jaxdist")
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        script.load()([*command.split()[1:], "--help"])
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", out.getvalue())))


def surface():
    found = dict(members("jaxdist", jd))
    for result in results():
        found |= members(type(result).__name__, type(result))
        found[type(result).__name__] = None  # Only the library makes one.
    for command in "jaxdist", "jaxdist demo", "jaxdist launch":
        found |= {f"{command} {flag}": None for flag in flags(command)}
    return {name: value for name, value in found.items() if name not in INTERNAL}


if __name__ == "__main__":
    jd.simulate_devices(2)
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in surface().items()]
    path = Path(__file__).with_name(importlib.metadata.version("jaxdist")) / "surface.json"
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"{len(lines)} names from {jd.__file__}", file=sys.stderr)
