"""Launchers that meet in a folder, and machines that come and go."""

import concurrent.futures
import time

import pytest

from jaxdist._cli.attempt import AttemptResult, NodeAssignment
from jaxdist._cli.main import main
from jaxdist._cli.rendezvous import Decision, Limits, Rendezvous, review
from tests.processes import jobs

FINISHED, ABANDONED = AttemptResult("finished", has_trained=True), AttemptResult("abandoned")
CRASHED = AttemptResult("failed", 7, has_trained=True)


@pytest.mark.parametrize(
    ("outcomes", "status", "failures"),
    [
        ([FINISHED, FINISHED], 0, 0),
        ([FINISHED, None], None, 0),
        ([CRASHED, None], None, 0),  # Its peer's machine was lost.
        ([CRASHED, AttemptResult("stopped")], None, 0),
        ([FINISHED, AttemptResult("stopped")], None, 0),
        ([CRASHED, ABANDONED], None, 1),
    ],
)
def test_only_the_scripts_own_failures_use_up_restarts(outcomes, status, failures):
    reports = {name: outcome for name, outcome in zip("ab", outcomes, strict=True) if outcome}
    after = review(Decision("ab"), reports, Limits(1, 2, max_restarts=1))
    assert (after.status, after.failures) == (status, failures)
    assert review(Decision("ab"), reports, Limits(1, 2, max_restarts=0)).status == (7 if failures else status)


def test_a_size_that_the_script_cannot_use_is_named_and_passed_over():
    limits, batch = Limits(1, 3, 0), AttemptResult("failed", 1, startup_error="9 rows cannot be cut in 2")
    after = review(Decision("ab", sizes_that_trained=[3]), {"a": batch, "b": ABANDONED}, limits)
    assert after.remark == "the job cannot use 2 node(s): 9 rows cannot be cut in 2" and after.status is None
    assert [after.largest_size(available, limits) for available in range(5)] == [None, 1, 1, 3, 3]
    # Before any size has worked, the same error may be any bug.
    assert review(Decision("ab"), {"a": batch, "b": batch}, limits).status == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("elastic", [False, True])
def test_a_size_that_the_mesh_cannot_use_is_not_tried_again(tmp_path, capsys, elastic):
    (tmp_path / "train.py").write_text("import jaxdist as jd; jd.initialize(); jd.hybrid_parallel(model=2)")
    options = ["--rendezvous", str(tmp_path / "meet"), "--heartbeat-timeout", "6"] * elastic
    assert main(["launch", *options, "--max-restarts", "5", str(tmp_path / "train.py")]) == 1
    err = capsys.readouterr().err
    assert err.count("Traceback") == 1 and "the job cannot use 1 " in err and "needs a multiple of 2 devices" in err


@pytest.fixture
def nodes(tmp_path):
    """Makes launchers without workers. Each `meet` runs in a thread, and gives a future."""
    made, is_over = [], []
    with concurrent.futures.ThreadPoolExecutor(8) as pool:

        def node(limits=Limits(1, 2, 0), settings="-n 1", timeout=60):
            made.append(rendezvous := Rendezvous(tmp_path, limits, settings, patience=2))
            return rendezvous, lambda outcome=None: pool.submit(
                rendezvous.meet, outcome, None, 1234, timeout, lambda: bool(is_over)
            )

        yield node
        is_over.append(True)
    for rendezvous in made:
        rendezvous.leave()


def news_for(rendezvous):
    heard = []
    assert jobs.eventually(lambda: heard.append(rendezvous.stop_reason()) or heard[-1], seconds=30)
    return heard[-1]


def test_a_spare_node_steps_in_and_all_hear_of_the_end(nodes):
    (a, meet_a), (b, meet_b) = nodes(Limits(2, 2, 0)), nodes(Limits(2, 2, 0))
    places = [future.result(30) for future in (meet_a(), meet_b())]
    assert sorted(places) == [NodeAssignment(2, rank, "127.0.0.1", 1234, 0) for rank in (0, 1)]
    (_, meet_spare), (_, meet_idle) = nodes(Limits(2, 2, 0)), nodes(Limits(2, 2, 0))
    waiting = {meet_spare(): meet_spare, meet_idle(): meet_idle}
    time.sleep(0.5)
    assert a.stop_reason() is None and not any(future.done() for future in waiting)

    b.leave()
    assert news_for(a).can_save
    assert meet_a(AttemptResult("stopped")).result(30) == NodeAssignment(2, 0, "127.0.0.1", 1234, 1)
    (taken,), (left_out,) = concurrent.futures.wait(waiting, 30, concurrent.futures.FIRST_COMPLETED)
    assert [future.result(30) for future in (meet_a(FINISHED), waiting[taken](FINISHED), left_out)] == [0] * 3


def test_the_folder_of_a_job_that_crashed_or_finished_serves_the_next(nodes):
    for restart in 0, 1:
        rendezvous, meet = nodes(Limits(1, 1, 0))
        assert meet().result(30).restart == restart
        if restart == 0:
            rendezvous._heartbeat._stopped.set()  # It dies, and leaves its file.
    assert meet(FINISHED).result(30) == 0
    assert nodes(Limits(1, 1, 0))[1]().result(30).restart == 0


def test_a_launcher_of_another_job_is_refused(nodes):
    first, meet = nodes(Limits(1, 1, 0))
    meet().result(30)
    with pytest.raises(ValueError, match="has -n 1, but this one has -n 8"):
        nodes(settings="-n 8")[1]().result(30)
    assert first.stop_reason() is None


def test_too_few_nodes_do_not_wait_for_ever(nodes, capsys):
    assert nodes(Limits(2, 3, 0), timeout=1)[1]().result(30) == 1
    assert "1 node(s) are here; waiting for more" in capsys.readouterr().err
