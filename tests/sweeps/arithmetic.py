"""Runs a program of the sweeps in float8, or with its matrices frozen in NF4, however small they are."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import qwix

from jaxdist._analysis import float8
from tests.sweeps.settings import ROWS, errors, under, under_jit


def assert_near_bfloat16_in_float8(build, setting, *, may_be_refused):
    """Sums of four terms do not average their rounding errors, so this catches a misplaced entry or a lost scale."""
    loss_fn, *arguments = build(jnp.dtype("float32"), ROWS[setting.fit])
    trainer = setting.trainer(loss_fn, ROWS[setting.fit])
    with mock.patch.multiple(float8, SMALLEST_SIDE=1, _TILE=1):
        found, expected = (under(dataclasses.replace(trainer, precision=x), *arguments) for x in ("float8", "bfloat16"))
    assert may_be_refused if found is None else max(errors(found, expected).values()) < 0.5, errors(found, expected)


def assert_like_jit_with_nf4_weights(build, setting, *, may_be_refused):
    loss_fn, params, batch, variables = build(jnp.dtype("float32"), ROWS[setting.fit])
    leaves, structure = jax.tree.flatten(params)
    is_matrix = [x.ndim > 1 and jnp.issubdtype(x.dtype, jnp.floating) for x in leaves]
    frozen = {
        i: qwix.quantize(jnp.asarray(x), "nf4", channelwise_axes=[0]) for i, x in enumerate(leaves) if is_matrix[i]
    }

    def with_base(trained, batch, variables, key, frozen=frozen):
        gain, others = trained
        weights = [qwix.dequantize(frozen[i]) if i in frozen else x for i, x in enumerate(others)]
        return loss_fn(structure.unflatten(weights), gain * batch, variables, key)

    trained = jnp.ones(batch.shape[-1]), [None if flag else x for x, flag in zip(leaves, is_matrix, strict=True)]
    found = under(setting.trainer(with_base, ROWS[setting.fit]), trained, batch, variables, frozen)
    expected = under_jit(with_base, trained, batch, variables)
    assert may_be_refused if found is None else max(errors(found, expected).values()) < 1e-4, errors(found, expected)
