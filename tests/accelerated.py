"""Has host devices run the rewrites that are meant for accelerators, on arrays of any size."""

import contextlib
from unittest import mock

from jaxdist._execution import early_mean
from jaxdist._execution.mapping import Execution
from jaxdist._passes import sequence_parallel


@contextlib.contextmanager
def as_on_accelerators():
    with (
        mock.patch.object(Execution, "is_for_accelerator", property(lambda self: "constrain" not in self.skipped)),
        mock.patch.object(early_mean, "LARGE_SLICE", 1),
        mock.patch.object(sequence_parallel, "LARGE_ACTIVATION", 1),
    ):
        yield
