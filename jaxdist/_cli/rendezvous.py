"""How the launchers of an elastic job agree on each attempt: through a shared folder, with no server and no leader.

Each launcher keeps a heartbeat there, `node-ID.json`. The job is a sequence of decisions, `decision-N.json`. Once all
members of one have reported back or fallen silent, any launcher may write the next, and the first to do so prevails.
"""

import contextlib
import dataclasses
import json
import os
import re
import socket
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from etils import epath

from jaxdist._cli.attempt import AttemptResult, NodeAssignment, StopReason
from jaxdist._cli.workers import say
from jaxdist._runtime.progress import Heartbeat, HeartbeatStatus, Listener


class Limits(NamedTuple):
    fewest: int  # nodes
    most: int
    max_restarts: int


@dataclasses.dataclass(frozen=True)
class Decision:
    """The next attempt of a job, or its end. Each carries all that the next needs, so any launcher can make it.

    Attributes:
        members: The launchers that run the attempt, in the order of their ranks.
        coordinator: The host and the port of the first.
        status: If the job is over, what every launcher exits with.
        restart: How many attempts came before.
        failures: How many of those failed with no machine lost.
        sizes_that_trained: Numbers of nodes at which a step has been taken.
        unusable: The numbers of nodes that the script cannot use, each with its error.
        remark: What each launcher tells the user.
    """

    members: Sequence[str] = ()
    coordinator: tuple[str, int] = ("", 0)
    status: int | None = None
    restart: int = -1
    failures: int = 0
    sizes_that_trained: Sequence[int] = ()
    unusable: Sequence[tuple[int, str]] = ()
    remark: str = ""

    def largest_size(self, available: int, limits: Limits) -> int | None:
        """The most nodes that the job can use out of those `available`, or None if no number will do."""
        sizes = range(limits.fewest, min(available, limits.most) + 1)
        return max(set(sizes) - {size for size, _ in self.unusable}, default=None)


def review(last: Decision, outcomes: Mapping[str, AttemptResult], limits: Limits) -> Decision:
    """The job's state after the attempt `last`, before the next members are chosen.

    A member without an entry in `outcomes` has been lost.
    """
    size, reports = len(last.members), [outcomes[name] for name in last.members if name in outcomes]
    trained = {*last.sizes_that_trained, *(size for report in reports if report.has_trained)}
    after = dataclasses.replace(last, members=(), sizes_that_trained=sorted(trained), remark="")
    endings = {report.ending for report in reports}
    if len(reports) < size or "stopped" in endings or not reports:
        return after  # Any failure is then an effect, and not the script's fault.
    if endings == {"finished"}:
        return dataclasses.replace(after, status=0)

    failed = [report for report in reports if report.ending == "failed"]
    status = failed[0].status if failed else 1
    # A script that works at another size, and raises before its first step at this one, most likely cannot use it.
    works_elsewhere = bool(trained) and size not in trained
    startup_errors = [report.startup_error for report in reports if report.blames_size or works_elsewhere]
    if startup_error := next(filter(None, startup_errors), None):
        remark = f"the job cannot use {size} node(s): {startup_error}"
        after = dataclasses.replace(after, unusable=[*last.unusable, (size, startup_error)], remark=remark)
        has_other_size = after.largest_size(limits.most, limits) is not None
        return after if has_other_size else dataclasses.replace(after, status=status)
    if not failed:  # A launcher was thought to be lost, but has answered after all.
        return after
    if last.failures >= limits.max_restarts:
        return dataclasses.replace(after, status=status, remark="the job has failed, and has no restart left")
    remark = f"restart {last.failures + 1} of {limits.max_restarts}"
    return dataclasses.replace(after, failures=last.failures + 1, remark=remark)


class Rendezvous:
    """One launcher's view of the folder.

    Args:
        settings: The options that all launchers of a job must have alike.
        patience: The seconds of silence after which a launcher counts as lost.
    """

    def __init__(self, folder: Path, limits: Limits, settings: str, patience: float) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._limits, self._settings = folder, limits, settings
        self._interval, self._time_to_gather = patience / 20, patience / 2
        self._name = f"node-{uuid.uuid4().hex[:12]}"
        self._listener = Listener(epath.Path(folder), "node-*.json", patience)
        self._heartbeat = Heartbeat(
            epath.Path(folder, f"{self._name}.json"), {"settings": settings}, 2 * self._interval, revive=True
        )
        self._has_run, self._listened_at, self._said = False, 0.0, set[str]()
        self._number, self._decision = self._latest()
        if self._decision.status is not None:
            say(f"the job that last met in {folder} is over, so this is a new one")
            self._decision = Decision()

    def leave(self) -> None:
        self._heartbeat.stop()

    def meet(
        self, outcome: AttemptResult | None, host: str | None, port: int, timeout: float, give_up: Callable[[], bool]
    ) -> NodeAssignment | int:
        """Reports `outcome`, and waits for a place in the next attempt, or else for the job's exit status.

        Args:
            host, port: Where this machine listens if it becomes node 0. Without a host, its own name is used.
            timeout: How long to wait while there are too few nodes.
        """
        offer = {"machine": socket.gethostname(), "host": host, "port": port}
        self._heartbeat.update(after=self._number, outcome=outcome, **offer)
        waiting_since = last_arrival = time.monotonic()
        present: set[str] = set()
        while not give_up():
            with contextlib.suppress(OSError):  # The folder may be unreachable for a moment.
                if self._follow():
                    if self._decision.status is not None:
                        return self._decision.status
                    if self._name in self._decision.members:
                        return self._start_as_member()
                    self._heartbeat.update(after=self._number, outcome=None)

                nodes = self._nodes()
                waiting = {name: node.record for name, node in nodes.items() if self._is_waiting(node)}
                if waiting.keys() - present:
                    present, last_arrival = set(waiting), time.monotonic()
                if any(name in nodes and name not in waiting for name in self._decision.members):
                    waiting_since = time.monotonic()  # The attempt is still running, or may be.
                elif self._name in waiting:
                    self._decide(waiting, may_expect_more=time.monotonic() - last_arrival < self._time_to_gather)
            if time.monotonic() - waiting_since > timeout:
                say(f"too few nodes have come to {self._folder} in {timeout} seconds. Do all of them see that folder?")
                return 1
            time.sleep(self._interval)
        return 1

    def stop_reason(self) -> StopReason | None:
        """Why the running attempt should end because of another launcher, or None if it should go on."""
        if time.monotonic() - self._listened_at < self._interval:
            return None
        self._listened_at = time.monotonic()
        with contextlib.suppress(OSError):  # The others will give this launcher up if the error lasts.
            if self._path(self._number + 1).exists():
                return StopReason("the others have gone on without this node", can_save=False)
            return self._reason_to_stop(self._nodes())
        return None

    def _reason_to_stop(self, nodes: dict[str, HeartbeatStatus]) -> StopReason | None:
        members = self._decision.members
        for rank, name in enumerate(members):
            if name not in nodes and (self._folder / f"{name}.json").exists():
                return StopReason(f"node {rank} has fallen silent", can_save=False)
            if name not in nodes:
                return StopReason(f"node {rank} has left", can_save=True)
            if self._is_waiting(nodes[name]) and (outcome := self._outcome(nodes[name].record)):
                if outcome.ending == "finished":
                    continue
                return StopReason(f"the processes of node {rank} have ended", can_save=outcome.ending == "stopped")
        arrived = [name for name, node in nodes.items() if name not in members and self._is_waiting(node)]
        size = self._decision.largest_size(len(members) + len(arrived), self._limits) or 0
        return StopReason(f"stopping, to go on with {size} nodes", can_save=True) if size > len(members) else None

    def _decide(self, waiting: dict[str, dict[str, Any]], *, may_expect_more: bool) -> None:
        """Writes the next decision, unless another launcher is quicker, or it is better to wait for more nodes."""
        last = self._decision
        outcomes = {name: outcome for name, record in waiting.items() if (outcome := self._outcome(record))}
        decision = review(last, outcomes, self._limits)
        if decision.status is None:
            self._say_once(decision.remark)
            size = decision.largest_size(len(waiting), self._limits)
            if size is None:
                self._say_once(f"{len(waiting)} node(s) are here; waiting for more")
                return
            if may_expect_more and not outcomes and len(waiting) < self._limits.most:
                return
            previous_members = [name for name in last.members if name in waiting]
            members = [*previous_members, *sorted(waiting.keys() - previous_members)][:size]
            first = waiting[members[0]]
            on_one_machine = len({waiting[name]["machine"] for name in members}) == 1
            host = first["host"] or ("127.0.0.1" if on_one_machine else first["machine"])
            decision = dataclasses.replace(
                decision, members=members, coordinator=(host, first["port"]), restart=last.restart + 1
            )

        # Making a link fails if the name is taken, and is atomic also on NFS.
        draft = self._folder / f"{self._name}.decision"
        draft.write_text(json.dumps(dataclasses.asdict(decision)))
        try:
            os.link(draft, self._path(self._number + 1))
        except FileExistsError:
            pass
        except OSError as error:
            raise ValueError(f"--rendezvous {self._folder} must allow hard links, as NFS does: {error}") from None
        finally:
            draft.unlink()

    def _follow(self) -> bool:
        """Moves on to the next decision, if one has been made."""
        if not self._path(self._number + 1).exists():
            return False
        self._decision = self._read(self._number + 1)
        self._number += 1
        self._say_once(self._decision.remark)
        self._said.clear()
        return True

    def _start_as_member(self) -> NodeAssignment:
        self._has_run = True
        for name, node in self._listener.listen().items():
            if node.is_silent and name not in self._decision.members:
                (self._folder / f"{name}.json").unlink(missing_ok=True)
        members = self._decision.members
        place = NodeAssignment(
            len(members), members.index(self._name), *self._decision.coordinator, self._decision.restart
        )
        say(f"starting as node {place.node_rank} of {place.nodes}")
        return place

    def _nodes(self) -> dict[str, HeartbeatStatus]:
        """The launchers of this job that have not fallen silent."""
        nodes = {name: node for name, node in self._listener.listen().items() if not node.is_silent}
        for node in nodes.values():
            if node.beats and node.record["settings"] != self._settings and not self._has_run:
                raise ValueError(
                    f"Another launcher in {self._folder} has {node.record['settings']}, but this one has "
                    f"{self._settings}. Give all launchers of a job the same, and each job a folder of its own."
                )
        return {
            name: node
            for name, node in nodes.items()
            if name in self._decision.members or node.record.get("settings") == self._settings
        }

    def _is_waiting(self, node: HeartbeatStatus) -> bool:
        """Whether a launcher is alive, and waits for the decision after the current one."""
        return node.beats > 0 and node.record.get("after") == self._number

    @staticmethod
    def _outcome(record: dict[str, Any]) -> AttemptResult | None:
        return AttemptResult(*record["outcome"]) if record["outcome"] else None

    def _latest(self) -> tuple[int, Decision]:
        names = (re.fullmatch(r"decision-(\d+)\.json", path.name) for path in self._folder.iterdir())
        number = max((int(name[1]) for name in names if name), default=0)
        return number, self._read(number) if number else Decision()

    def _read(self, number: int) -> Decision:
        try:
            return Decision(**json.loads(self._path(number).read_text()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self._path(number)} is damaged ({error}). Use an empty --rendezvous folder.") from None

    def _path(self, number: int) -> Path:
        return self._folder / f"decision-{number}.json"

    def _say_once(self, message: str) -> None:
        if message and message not in self._said:
            self._said.add(message)
            say(message)
