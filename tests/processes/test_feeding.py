"""Three real processes with unequal data, of which one has none."""

import itertools
import json
import re

import numpy as np
import pytest

from tests.processes import feeding, jobs

EXAMPLES = [feeding.examples(rank) for rank in range(3)]
BATCHES = [x for parts in itertools.zip_longest(*EXAMPLES, fillvalue=[]) if len(x := np.concatenate(parts))]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("feeding")
    with jobs.launcher("-n", 3, "--devices-per-process", 2, "-m", "tests.processes.feeding", directory) as process:
        jobs.finish(process)
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(3)]


@pytest.mark.exhaustive
def test_every_example_counts_once_in_a_pass(results):
    x = np.concatenate(BATCHES)
    expected = {"loss": np.mean(np.log(x) ** 2), "weight": len(x), "sum": x.sum(), "top": x.max()}
    assert [own["pass"] for own in results] == [pytest.approx(expected)] * 3
    assert [own["shared rows"] for own in results] == [np.concatenate(EXAMPLES[0]).sum()] * 3


def test_training_is_that_of_one_device_on_the_joined_batches(results):
    weight = 0.0
    for x in BATCHES:
        weight -= feeding.RATE * 2 * np.mean(weight - np.log(x))
    assert [own["weight"] for own in results] == [pytest.approx(weight)] * 3


def test_each_process_gets_the_predictions_for_what_it_gave(results):
    for own, examples in zip(results, EXAMPLES, strict=True):
        assert len(own["own predictions"]) == len(BATCHES)
        assert list(filter(None, own["own predictions"])) == [(2 * x).tolist() for x in examples if len(x)]
        assert own["all predictions"] == list(range(2, 16, 2))


def test_each_process_feeds_its_own_clients_and_gets_its_own_rows(results):
    for rank, (own, examples) in enumerate(zip(results, EXAMPLES, strict=True)):
        given = [x for batch in examples for x in batch]
        assert own["many clients"] == [5.5, list(range(4 * rank, 4 * rank + 4)), given]


def test_an_uneven_batch_that_all_processes_give_is_shared(results):
    assert [own["uneven"] for own in results] == [15.5] * 3


def test_a_process_that_has_ended_follows_the_others_shapes(results):
    assert [own["lengthening"] for own in results] == [[[6, 6, 1], [4, 6, 2], [2, 6, 3]]] * 3


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        ("own rows", r"ValueError: .* different batches.*trainer\.feed"),
        ("own lengths", r"ValueError: .* different batches.*trainer\.feed"),
        ("unequal shards", r"ValueError: .*\[2, 4, 2\] rows.*trainer\.feed"),
        ("broken loader", "ZeroDivisionError|RuntimeError: The loader of process 1 has failed"),
        ("other widths", "ValueError: .*different shapes"),
        ("not shared", r"ValueError: .*plan\.data_shard"),
        ("uneven", "ValueError: .*batch/0 has 2, batch/1 has 4.*the same global batch"),
        ("unequal clients", r"ValueError: .*replicas=7.*multiple of data"),
        ("unknown structure", "TypeError: .*one batch with no rows"),
    ],
)
def test_a_mistake_is_an_error_in_every_process(results, attempt, message):
    errors = [own["errors"][attempt] for own in results]
    assert all(re.match(message, error or "") for error in errors), errors
