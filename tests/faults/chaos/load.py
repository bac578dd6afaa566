"""Starts, feeds, terminates, purges and erases workflows, and remembers what was accepted."""

from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import dtpg
from tests.faults.chaos.placement import SITES
from tests.faults.chaos.tenants import ERASED, TENANTS
from tests.faults.chaos.workflows import ACCOUNTS, account_id

ROUND = {
    "render": 3,
    "order": 60,
    "fan": 195,
    "parcel": 20,
    "pay": 16,
    "transfer": 6,
    "victim": 3,
    "chain": 4,
    "placed": 8,
}
_SENDERS = 6
_ROUNDS_IN_FLIGHT = 6
_LATE_ROUNDS = 50
"""Set aside, so that the load goes on while a few instances wait for a dead worker's lease."""


class Load:
    def __init__(self, client, random, patience):
        self._client, self._random, self._patience = client, random, patience
        self._in_flight, self._late = deque(), deque()
        self._victims = deque()
        self.started = {}
        """Each accepted instance's name, by its id."""
        self.terminated, self.purged = set(), set()
        self.balances, self.operations = Counter(), Counter()

    def step(self):
        doomed = f"{ERASED}{len(self.started)}"
        self.purged.update(self._start("victim", 2, doomed) + self._start("fan", 5, doomed))
        ids = {name: self._start(name, count) for name, count in ROUND.items()}
        self._victims.extend(ids.pop("victim"))
        self._in_flight.append([found for listed in ids.values() for found in listed])
        with ThreadPoolExecutor(_SENDERS) as senders:
            for place, _ in enumerate(senders.map(self._pay, ids["order"])):
                if place % 10 == 0 and self._victims and self._random.random() < 0.7:
                    self._end_victim()
                if place % 20 == 0:
                    self._interrupt(self._random.choice(ids["chain"]))
        self._client.erase_tenant(doomed)
        for number in self._random.sample(range(ACCOUNTS), 3):
            self._client.signal_entity(account_id(number), "add", 1)
            self._book(number, 1)
        if len(self._in_flight) > _ROUNDS_IN_FLIGHT:
            self._late.append(self._in_flight.popleft())
            with suppress(TimeoutError, dtpg.DatabaseUnavailableError):
                self._client.wait_for_many(self._late[-1], fetch_payloads=False, timeout=1)
        if len(self._late) > _LATE_ROUNDS:
            self._await_round(self._late.popleft())

    def finish(self):
        while self._victims:
            self._end_victim()
        for ids in (*self._late, *self._in_flight):
            self._await_round(ids)

    def _pay(self, instance_id):
        self._client.raise_orchestration_event(instance_id, "paid", data=instance_id)

    def _interrupt(self, instance_id):
        """Takes the instance from its worker, most often in the middle of an eager activity."""
        self._client.suspend_orchestration(instance_id)
        self._client.resume_orchestration(instance_id)

    def _start(self, name, count, tenant=None):
        ids = [f"{name}-{len(self.started) + i}" for i in range(count)]
        specs = [self._spec() if name in ("pay", "transfer", "victim") else None for _ in ids]
        priority = self._random.choice([-1, 0, 0, 5])
        require = None
        if name == "placed":
            site = self._random.choice(SITES)
            specs, require = [site] * count, {"site": site}
        tenants = [tenant or self._random.choice(TENANTS) for _ in ids]
        self._client.schedule_many(
            name, specs, instance_ids=ids, priority=priority, require=require, tenants=tenants
        )
        for instance_id, spec in zip(ids, specs, strict=True):
            self.started[instance_id] = name
            if name == "transfer":
                self._book(spec["from"], -spec["amount"])
                self._book(spec["to"], spec["amount"])
        return ids

    def _spec(self):
        source, target = self._random.sample(range(ACCOUNTS), 2)
        return {"from": source, "to": target, "amount": self._random.randrange(1, 1000)}

    def _book(self, number, amount):
        self.balances[number] += amount
        self.operations[number] += 1

    def _end_victim(self):
        instance_id = self._victims.popleft()
        self._client.terminate_orchestration(instance_id)
        self.terminated.add(instance_id)
        if self._random.random() < 0.5:
            self._client.purge_orchestration(instance_id)
            self.purged.add(instance_id)

    def _await_round(self, ids):
        self._client.wait_for_many(ids, fetch_payloads=False, timeout=self._patience)
        purged = self._random.choice(ids)
        self._client.purge_orchestration(purged)
        self.purged.add(purged)
