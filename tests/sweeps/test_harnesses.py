"""The harnesses with which JAX tests its own operations. The first argument of each is the batch."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.internal_test_util.test_harnesses import StaticArg, all_harnesses

import jaxdist as jd
from tests.sweeps.settings import AXES, errors, settings_for, under, under_jit, weighed

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore:Casting complex")]

UNDEFINED = {
    "reduce": "its start is not neutral, so the result depends on how the array is split",
    "approx_top_k": "it may choose otherwise on each part",
}
DTYPE = re.compile(r"(bfloat|float|complex|u?int)\d+(_e\dm\d\w*?(?=_))?|bool")


def batch_shape(harness):
    arguments = [x for x in harness.arg_descriptors if not isinstance(x, StaticArg)]
    return getattr(arguments[0], "shape", ()) if arguments else ()


def bundles():
    """Harnesses that differ only in their types share a program, which is quicker."""
    found = collections.defaultdict(list)
    for harness in all_harnesses:
        shape = batch_shape(harness)
        if harness.group_name not in UNDEFINED and harness.filter("cpu") and shape and 0 not in shape:
            found[DTYPE.sub("", harness.fullname), shape].append(harness)
    return {f"{name} {shape}": harnesses for (name, shape), harnesses in found.items()}


BUNDLES = bundles()


def has_tokens(name):
    shape = batch_shape(BUNDLES[name][0])
    return len(shape) > 1 and shape[1] > 1


def bounded(y):
    """Any result as floats of about 1, in which its neighbours still differ."""
    if jnp.issubdtype(y.dtype, jax.dtypes.prng_key):
        y = jax.random.key_data(y)
    if not jnp.issubdtype(y.dtype, jnp.inexact):
        return jnp.sin((y.astype("int32") % 251).astype("float32"))
    y = (y.real + 2 * y.imag if jnp.iscomplexobj(y) else y).astype("float32")
    return jnp.arcsinh(jnp.where(jnp.isfinite(y), y, 0))


def term_of(harness, others):
    def term(scale, x):
        is_float = jnp.issubdtype(x.dtype, jnp.inexact)
        results = jax.tree.leaves(harness.dyn_fun(x * scale.astype(x.dtype) if is_float else x, *others))
        return sum(weighed(bounded(y), seed) for seed, y in enumerate(results))

    return term


def with_gradient_if_any(term, scale, x):
    try:
        traced = jax.jit(jax.grad(term)).trace(scale, x)
        if jnp.iscomplexobj(x):  # Some gradients of complex numbers fail only as they are lowered.
            traced.lower()
    except (NotImplementedError, TypeError, ValueError, AssertionError):
        return lambda scale, x: term(lax.stop_gradient(scale), x)
    return term


def tolerance_of(*arrays):
    dtypes = [x.dtype for x in jax.tree.leaves(arrays) if jnp.issubdtype(x.dtype, jnp.inexact)]
    return max([2e-4, *(4 * float(jnp.finfo(dtype).eps) for dtype in dtypes)])


@pytest.mark.sweep(every=40)
@pytest.mark.parametrize(
    ("name", "setting"),
    [
        (name, setting)
        for name in BUNDLES
        for setting in settings_for(name, [axis for axis in AXES if axis != "sequence" or has_tokens(name)])
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_an_operation(name, setting, record_property):
    terms, params, batch, tolerances = {}, {}, {}, {}
    for number, harness in enumerate(BUNDLES[name]):
        label = f"{number} {np.dtype(harness.dtype).name}"
        x, *others = map(np.asarray, harness.dyn_args_maker(np.random.RandomState(number)))
        params[label], batch[label] = np.ones(x.shape[1:], np.float32), x
        terms[label] = with_gradient_if_any(term_of(harness, list(map(jnp.asarray, others))), params[label], x)
        tolerances[label] = tolerance_of(x, others, jax.eval_shape(harness.dyn_fun, x, *others))

    def loss_fn(params, batch, variables, key):
        values = {label: term(params[label], batch[label]) for label, term in terms.items()}
        return jd.Loss(sum(values.values()), metrics=values)

    by_features = [("", jax.P(*[None] * (x.ndim - 2), "model"))] if x.ndim > 1 and x.shape[-1] % 2 == 0 else None
    expected = under_jit(loss_fn, params, batch)
    found = under(setting.trainer(loss_fn, len(x), by_features), params, batch)
    record_property("refused" if found is None else "compared", len(terms))
    for label, tolerance in tolerances.items() if found else ():
        own = ({kind: results[kind][label] for kind in ("metrics", "grads")} for results in (found, expected))
        assert max(errors(*own).values()) <= tolerance, label
