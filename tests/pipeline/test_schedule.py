import itertools
import re

import pytest

import jaxdist as jd

SHAPES = list(itertools.product([1, 2, 3, 4], [1, 2, 3, 8, 9]))


@pytest.mark.parametrize(
    ("name", "chunks"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2), ("interleaved", 3), ("zero-bubble", 1)]
)
def test_each_microbatch_passes_each_part_once_each_way_in_order(name, chunks):
    for stages, microbatches in SHAPES:
        tasks = jd.Schedule(name, stages, microbatches, chunks).tasks
        for microbatch in range(microbatches):
            own = sorted((t for t in tasks if t.microbatch == microbatch), key=lambda t: t.forward)
            assert [(t.chunk, t.stage) for t in own] == list(itertools.product(range(chunks), range(stages)))
            # Nothing is queued between stages, so each result must be taken up at the very next tick.
            assert all((b.forward - a.forward, a.backward - b.backward) == (1, 1) for a, b in itertools.pairwise(own))
            assert own[-1].backward >= own[-1].forward
        assert len({(t.stage, t.forward) for t in tasks}) == len({(t.stage, t.backward) for t in tasks}) == len(tasks)


@pytest.mark.parametrize(
    ("name", "idle", "saved"),
    [("gpipe", 3 / 11, 11), ("1f1b", 3 / 11, 7), ("interleaved", 3 / 19, 15), ("zero-bubble", 3 / 27, 9)],
)
def test_idle_fraction_and_saved_inputs(name, idle, saved):
    schedule = jd.Schedule(name, stages=4, microbatches=8)
    assert (schedule.idle_fraction, schedule.saved_inputs) == (pytest.approx(idle), saved)


def test_drawing():
    assert str(jd.Schedule("gpipe", 2, 2)).splitlines() == [
        "stage 0 | F0 | F1 | .. | .. | B0 | B1",
        "stage 1 | .. | F0 | F1 | B0 | B1 | ..",
    ]


def test_zero_bubble_gives_each_weights_pass_a_free_slot_after_its_backward_pass():
    for stages, microbatches in SHAPES:
        for row in str(jd.Schedule("zero-bubble", stages, microbatches)).splitlines():
            passes = re.findall(r"[FBW]\d+", row)
            assert len(passes) == len(set(passes)) == 3 * microbatches
            assert all(
                passes.index(f"F{m}") < passes.index(f"B{m}") < passes.index(f"W{m}") for m in range(microbatches)
            )


def test_zero_bubble_waits_a_third_as_long_as_1f1b():
    # A backward slot of 1F1B is as long as two of the others, so it waits for 3 * (1 + 2) of them.
    rows = str(jd.Schedule("zero-bubble", stages=4, microbatches=16)).splitlines()
    assert [row.count("...") for row in rows] == [3, 3, 3, 3]
