import numpy as np
import optax
import pytest

import jaxdist as jd
from tests.models import assert_close
from tests.transforms.contexts import every_context, trajectory


@pytest.mark.parametrize(("rule", "factor"), [("linear", 16), ("sqrt", 4), ("none", 1), (2.5, 2.5)])
def test_rules(rule, factor):
    assert jd.scale_learning_rate(0.5, rule, 16)(0) == 0.5 * factor


def test_warm_up_starts_at_the_base_rate():
    rate = jd.scale_learning_rate(0.1, "linear", 32, warmup_steps=10)
    assert_close([rate(step) for step in (0, 5, 10, 50)], [0.1, 1.65, 3.2, 3.2])


def test_on_top_of_a_schedule():
    assert_close(jd.scale_learning_rate(optax.linear_schedule(1.0, 0.0, 10), "sqrt", 4)(5), 1.0)


@every_context
@pytest.mark.parametrize(("num_workers", "factors"), [(None, [1, 2.5, 4, 4]), (9, [1, 5, 9, 9])])
def test_the_transformation_scales_adam(mapped, num_workers, factors):
    tx = optax.chain(optax.adam(0.1), jd.scale_by_workers("linear", num_workers=num_workers, warmup_steps=2))
    path, _ = mapped(trajectory(tx, 0.0))(np.ones((4, 4), np.float32))
    assert_close(path[0], -0.1 * np.cumsum(factors))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rule": "cubic"}, "'linear', 'sqrt', 'none'"),
        ({"rule": -1}, "rule=-1"),
        ({"rule": "linear", "num_workers": 0}, "num_workers=0"),
        ({"rule": "linear", "warmup_steps": -1}, "warmup_steps=-1"),
    ],
)
def test_errors(arguments, message):
    with pytest.raises(ValueError, match=message):
        jd.scale_by_workers(**arguments)
