"""Clients that run beside the load, each through one short story after another.

Each notes what must be true at the end. `losses.py` holds that against the ledger and the database.
"""

import fcntl
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import dtpg
from tests.faults.chaos import bursts, demanding, ledger, sealing
from tests.processes.support import pids_in
from tests.support.programs import eventually

_PRIORITY = 9  # ahead of the load's backlog, so that a run has time for many stories
_PAUSE = 0.1
_REUSES = ("restart", "if_finished", "purge")


@dataclass
class Expected:
    computations: set = field(default_factory=set)
    """Ids whose activities ran on the worker that is only ever busy."""
    forks: set = field(default_factory=set)
    events: set = field(default_factory=set)
    """The id and the number of each accepted event."""
    debounces: dict = field(default_factory=dict)
    """For each id that a debounce returned, the input of the last call that did."""
    documents: set = field(default_factory=set)
    """Ids whose payloads went through the store."""
    receipts: dict = field(default_factory=dict)
    """By id, how many of its runs' unawaited activities must run."""
    terminated_parents: set = field(default_factory=set)
    starts: set = field(default_factory=set)
    """Ids that were started once, with a lost reply, and purged before the retry."""
    successors: set = field(default_factory=set)
    """Ids that were reused while a call for their predecessor was being retried."""


class Scenarios:
    """`client` suffers the proxy's faults. `bystander` has a way of its own to the server."""

    def __init__(self, client, bystander, proxy, fleet, folder, seed, patience):
        self._client, self._bystander = client, bystander
        self._proxy, self._fleet, self._folder = proxy, fleet, folder
        self._seed, self._patience = seed, patience
        self._is_over = threading.Event()
        self._threads = []
        self.expected = Expected()
        self.problems = []

    def start(self):
        # Several clients for some, since a story stands still while a killed worker holds its work.
        clients = {
            self.compute: 1,
            self.fork: 1,
            self.kill_a_child: 1,
            self.drain: 2,
            self.send_webhooks: 1,
            self.debounce: 1,
            self.archive: 2 * sealing.is_on(),
            self.leave_receipts: 1,
            self.leave_children: 2,
            self.lose_a_start: 2,
            self.lose_an_event: 1,
            self.lose_a_termination: 1,
        }
        self._threads = [
            threading.Thread(target=self._repeat, args=[story, f"{story.__name__}-{client}"])
            for story, count in clients.items()
            for client in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self):
        """Begin no further story. Each is told at least once."""
        self._is_over.set()

    def join(self):
        self.stop()
        for thread in self._threads:
            thread.join()

    def _repeat(self, story, prefix):
        choices = random.Random(f"{self._seed} {prefix}")
        for number in itertools.count():
            instance_id = f"{prefix}-{number}"
            try:
                story(instance_id, choices)
            except Exception as error:
                self.problems.append(f"a client's call failed in {instance_id}: {error!r}")
                return
            if self._is_over.wait(_PAUSE):
                return

    def compute(self, instance_id, _):
        self.expected.computations.add(instance_id)
        with (self._folder / demanding.GIL_FILE).open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            with ledger.awaiting(self._folder, "hold_gil", instance_id, self._patience):
                self._start("compute", instance_id)
            self._fleet.outlast_the_busy_lease()
        self._await_completion(instance_id)

    def archive(self, instance_id, choices):
        """Few documents, so that an object is often wanted again just as it is collected."""
        document = f"{choices.randrange(3)} {sealing.PAGE}"
        self._run("archive", instance_id, input=document)
        if self._client.get_orchestration_state(instance_id).get_output() != f"{document}, signed":
            self.problems.append(f"{sealing.WRONG_DOCUMENT}: {instance_id}")
        self.expected.documents.add(instance_id)
        if not instance_id.endswith("-0"):
            self._client.purge_orchestration(instance_id)

    def fork(self, instance_id, choices):
        self.expected.forks.add(instance_id)
        self._run("call", instance_id, input=choices.choice(["pool", "terminate"]))

    def kill_a_child(self, instance_id, choices):
        """That costs one attempt of its own activity, and none of those in the other children."""
        self._start("survive", instance_id)
        ends = time.monotonic() + self._patience
        while time.monotonic() < ends:  # a fault may move the attempt to another child
            time.sleep(choices.uniform(0, 1))
            self._fleet.kill_children(pids_in(self._folder, instance_id))
            with suppress(TimeoutError, dtpg.DatabaseUnavailableError):
                self._bystander.wait_for_orchestration_completion(instance_id, timeout=0.5)
                break
        self._await_completion(instance_id)
        self._is_over.wait(2)  # each replacement takes a core for a while

    def drain(self, instance_id, choices):
        """Each event comes as the last is handled, when the instance is about to end."""
        for number in range(20):
            with ledger.awaiting(self._folder, "handle", instance_id, seconds=1):
                self._raise_or_start(instance_id, number)
            self.expected.events.add((instance_id, number))
            if self._is_over.wait(2 ** choices.uniform(-10, -4)):
                return

    def send_webhooks(self, instance_id, choices):
        """Three senders share the id. Each instance reads one event, so none is left waiting."""

        def send(number):
            self._client.raise_or_start(
                "webhooks", instance_id, "number", data=number, priority=_PRIORITY
            )
            self.expected.events.add((instance_id, number))
            time.sleep(pauses[number])

        pauses = [2 ** choices.uniform(-8, -3) for _ in range(12)]
        with ThreadPoolExecutor(3) as senders:
            list(senders.map(send, range(len(pauses))))
        self._await_completion(instance_id)

    def debounce(self, key, choices):
        for number in range(10):
            instance_id = self._client.debounce(
                "debounced", key, input=number, wait=bursts.WAIT, priority=_PRIORITY
            )
            self.expected.debounces[instance_id] = number
            time.sleep(choices.uniform(0, 1.5) * bursts.WAIT.total_seconds())

    def leave_receipts(self, prefix, choices):
        """No receipt can run until its id has been reused, purged or terminated."""
        self._client.set_limit("activity", "receipt", concurrency=0)
        try:
            for ending in ("purge", "terminate", "nothing"):
                instance_id = f"{prefix}-{ending}"
                runs = self._run_and_reuse("mail", instance_id, choices)
                if ending == "purge":
                    self._client.purge_orchestration(instance_id)
                elif ending == "terminate":
                    self._client.terminate_orchestration(instance_id)
                self.expected.receipts[instance_id] = 0 if ending == "terminate" else runs
        finally:
            self._client.remove_limit("activity", "receipt")

    def leave_children(self, instance_id, choices):
        """Each run of the parent leaves a child that only a termination ends."""
        self._run_and_reuse("family", instance_id, choices)
        if choices.random() < 0.5:
            self._start("family", instance_id, input="stay", reuse_id_policy="if_finished")
            time.sleep(choices.uniform(0, 0.2))
            self._run("family", instance_id, reuse_id_policy="terminate")
        self._client.terminate_orchestration(instance_id)
        self.expected.terminated_parents.add(instance_id)
        if instance_id.endswith(tuple("13579")):  # the others stay, for the checker to see
            self._client.purge_orchestration(instance_id)

    def lose_a_start(self, instance_id, choices):
        self.expected.starts.add(instance_id)
        with self._retried_after(instance_id, self._start, "call", instance_id, input="charge"):
            eventually(lambda: self._bystander.get_orchestration_state(instance_id), self._patience)
            if choices.random() < 0.5:
                self._await_completion(instance_id)
            else:
                self._bystander.terminate_orchestration(instance_id)
            self._bystander.purge_orchestration(instance_id)

    def lose_an_event(self, instance_id, choices):
        self._start("approval", instance_id)
        options = {"data": "predecessor", "idempotency_key": choices.choice(["key", None])}
        send = self._client.raise_orchestration_event
        with self._retried_after(instance_id, send, instance_id, "approve", **options):
            self._await_completion(instance_id)
            self._reuse("approval", instance_id, choices, self._bystander)
        self._approve_successor(instance_id)

    def lose_a_termination(self, instance_id, choices):
        self._start("approval", instance_id)
        with self._retried_after(instance_id, self._client.terminate_orchestration, instance_id):
            self._bystander.wait_for_orchestration_completion(instance_id, timeout=self._patience)
            self._reuse("approval", instance_id, choices, self._bystander)
        self._approve_successor(instance_id)

    def _raise_or_start(self, instance_id, number):
        while True:
            with suppress(dtpg.OrchestrationAlreadyExistsError):
                self._start("drain", instance_id, reuse_id_policy="if_finished")
            with suppress(dtpg.OrchestrationFinishedError):
                self._client.raise_orchestration_event(instance_id, "number", data=number)
                return

    @contextmanager
    def _retried_after(self, instance_id, call, *arguments, **options):
        """Make a call whose reply is lost, and which finds that out only once the block is over."""
        is_over = threading.Event()
        self._proxy.lose_reply("dtpg.submit", f'"{instance_id}"', until=is_over)
        with ThreadPoolExecutor(1) as thread:
            called = thread.submit(call, *arguments, **options)
            try:
                yield
            finally:
                is_over.set()
        called.result()

    def _approve_successor(self, instance_id):
        self.expected.successors.add(instance_id)
        with suppress(dtpg.OrchestrationFinishedError):  # which the checker reports
            self._client.raise_orchestration_event(instance_id, "approve", data="successor")

    def _run_and_reuse(self, name, instance_id, choices):
        """Returns the number of runs."""
        self._run(name, instance_id)
        reuses = choices.randint(1, 2)
        for _ in range(reuses):
            self._reuse(name, instance_id, choices, self._client)
            self._await_completion(instance_id)
        return 1 + reuses

    def _reuse(self, name, instance_id, choices, client):
        way = choices.choice(_REUSES)
        if way == "restart":
            client.restart_orchestration(instance_id)
            return
        if way == "purge":
            client.purge_orchestration(instance_id)
        client.schedule_new_orchestration(
            name, instance_id=instance_id, priority=_PRIORITY, reuse_id_policy="if_finished"
        )

    def _start(self, name, instance_id, **options):
        self._client.schedule_new_orchestration(
            name, instance_id=instance_id, priority=_PRIORITY, **options
        )

    def _run(self, name, instance_id, **options):
        self._start(name, instance_id, **options)
        self._await_completion(instance_id)

    def _await_completion(self, instance_id):
        state = self._bystander.wait_for_orchestration_completion(
            instance_id, timeout=self._patience
        )
        if state.runtime_status is not dtpg.OrchestrationStatus.COMPLETED:
            ending = state.failure_details.message if state.failure_details else "terminated"
            self.problems.append(f"a run that did not complete: {instance_id}, {ending}")
