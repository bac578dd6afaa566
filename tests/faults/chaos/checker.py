"""Reads the database, the ledger and the server's log, and names every broken promise."""

from collections import defaultdict
from itertools import pairwise

import dtpg
from tests.faults.chaos import bursts, placement, policies, tenants
from tests.faults.chaos.losses import losses
from tests.faults.chaos.workflows import (
    ACCOUNTS,
    HOSTED,
    LINKS,
    OUTSIDE_THE_LOAD,
    OVERFULL,
    STEPPER,
    account_id,
    chain,
    worker_for,
)

_NONCES = {
    "render": 2,
    "order": 3,
    "fan": 3,
    "parcel": 2,
    "pay": 0,
    "transfer": 0,
    "chain": LINKS,
    "placed": 0,
}

_NEEDLESS_FORMER_RUNS = """_instances o where former_id is not null
    and not exists (select from dtpg.work_items where key = o.key)
    and not exists (select from dtpg._instances where parent_key = o.key)"""

# Each query finds rows that must not exist.
_MUST_BE_EMPTY = {
    "a history with a gap": """
        select instance_id from dtpg._instances o
        where former_id is null
          and turns <> (select count(*) from dtpg.history h where h.key = o.key)""",
    "something recorded twice": """
        select instance_id, type, task_id from dtpg.history_events
        where type <> 'OrchestratorStarted'
          and (type, name) is distinct from ('EventRaised', 'number')
        group by instance_id, type, task_id having count(*) > 1""",
    "a step on a worker that did not declare it": f"""
        select instance_id, worker from dtpg.history_events
        where type = 'OrchestratorStarted' and worker is distinct from
              case when instance_id ^@ 'chain-' then '{STEPPER}' else 'orchestrator' end""",
    "an instance that has not ended": """
        select instance_id, status from dtpg.instances
        where status not in ('completed', 'terminated')""",
    "an orphan history": "select key from dtpg.history except select key from dtpg._instances",
    "a lock that was never released": """
        select entity_id from dtpg.entities where locked_by is not null""",
    **{
        f"a row left in {table}": f"select key from dtpg.{table}"
        for table in ("work_items", "items", "inbox", "timers", "critical_sections")
    },
    "a row left in sends": "select target_id from dtpg.sends",
    "an earlier run that is kept for nothing": f"select key from dtpg.{_NEEDLESS_FORMER_RUNS}",
    "a payload of an earlier run": """
        select former_id from dtpg._instances o
        where former_id is not null and (num_nonnulls(input, output, failure, custom_status) > 0
                                         or exists (select from dtpg.history where key = o.key))""",
    "a dead letter": "select * from dtpg.dead_letters",
    **policies.MUST_BE_EMPTY,
    **tenants.MUST_BE_EMPTY,
    **placement.MUST_BE_EMPTY,
    **bursts.MUST_BE_EMPTY,
}


def is_quiet(db):
    tables = (
        "work_items",
        "inbox",
        "sends",
        "start_requests",
        "pins",
        "_schedules where next_at is not null",
        _NEEDLESS_FORMER_RUNS,
    )
    return not any(db.execute(f"select from dtpg.{table} limit 1").rowcount for table in tables)


def broken_promises(db, client, load, expected, ledger, server_log):
    problems = defaultdict(list)
    for promise, query in _MUST_BE_EMPTY.items():
        problems[promise] += db.execute(f"{query} limit 5").fetchall()
    problems |= losses(db, expected, ledger)
    _check_ledger(ledger, problems)
    _check_instances(db, load, ledger, problems)
    _check_bookings(db, load, problems)
    _check_accounts(client, load, problems)
    _check_replay(client, load, expected, problems)
    problems["a deadlock"] += [
        line for line in server_log.splitlines() if "deadlock detected" in line
    ]
    return [
        f"{promise} ({len(found)}): {found[:5]}" for promise, found in problems.items() if found
    ]


def _check_ledger(ledger, problems):
    problems["an activity on a worker that lacks its label or its pin"] += placement.misplaced(
        ledger
    )
    for run in ledger:
        if run.name not in HOSTED[run.role]:
            problems["an activity on a worker that did not declare it"].append(run)
        if run.details == OVERFULL:
            problems["more at once than a name's slots or a batch may hold"].append(run)
        is_misweighed = run.name == "weigh" and run.instance_id[-1] == "0"
        if run.attempt > (2 if run.name in ("flaky", "await_death") or is_misweighed else 1):
            problems["an attempt spent on a fault"].append(run)


def _check_instances(db, load, ledger, problems):
    by_nonce = {run.nonce: (run.instance_id, run.key) for run in ledger}
    inputs = {run.nonce: run.details for run in ledger if run.name == "link"}
    rows = db.execute(
        "select instance_id, status, output from dtpg.instances "
        "where parent_instance_id is null and name <> all (%s)",
        [[orchestrator.__name__ for orchestrator in OUTSIDE_THE_LOAD]],
    )
    stored = {instance_id: (status, output) for instance_id, status, output in rows}
    problems["an instance that nobody started"] += stored.keys() - load.started.keys()
    problems["a purged instance that still exists"] += stored.keys() & load.purged
    keys = set()
    for instance_id in load.started.keys() - load.purged:
        name = load.started[instance_id]
        status, output = stored.get(instance_id, ("lost", None))
        if status != ("terminated" if instance_id in load.terminated else "completed"):
            problems["an accepted instance that did not end as it should"].append(
                (instance_id, status)
            )
        elif status == "completed":
            runs = [by_nonce.get(nonce, ("", "")) for nonce in output["nonces"]]
            is_right = (
                len(runs) == _NONCES[name]
                and all(ran_for.partition(":")[0] == instance_id for ran_for, _ in runs)
                and output.get("paid", instance_id) == instance_id
                and output.get("is_isolated", True)
                and all(inputs.get(b, a) == a for a, b in pairwise(output["nonces"]))
                and keys.isdisjoint(key for _, key in runs)
            )
            keys.update(key for _, key in runs)
            if not is_right:
                problems["a wrong output"].append((instance_id, output))


def _check_bookings(db, load, problems):
    """Purged instances included. Ticks are checked in SQL."""
    counts = dict(db.execute("select instance_id, count(*) from bookings group by 1").fetchall())
    written = db.execute(
        """select instance_id, output, nonces from dtpg.instances
           left join (select instance_id, array_agg(nonce) as nonces from bookings group by 1) b
               using (instance_id)
           where name in ('pay', 'tick')"""
    )
    problems["a transactional write that is not the recorded one"] += [
        instance_id
        for instance_id, output, nonces in written
        if nonces != [(output or {}).get("booking")]
    ]
    problems["a transactional write lost or repeated"] += [
        (instance_id, counts.get(instance_id))
        for instance_id, name in load.started.items()
        if name == "pay" and counts.get(instance_id) != 1
    ]


def _check_accounts(client, load, problems):
    for number in range(ACCOUNTS):
        entity = client.get_entity(account_id(number))
        state = entity.get_typed_state() if entity else {"balance": 0, "operations": 0}
        expected = {"balance": load.balances[number], "operations": load.operations[number]}
        if state != expected:
            problems["an entity operation lost or repeated"].append((number, state, expected))


def _check_replay(client, load, expected, problems):
    ids = sorted(load.started.keys() - load.purged)
    sample = [*ids[:: max(len(ids) // 500, 1)], *{found for found, _ in expected.events}]
    worker = worker_for("orchestrator")
    worker.add_orchestrator(chain)
    try:
        worker.check_replay(map(client.get_orchestration_history, sample))
    except dtpg.DtpgError as error:
        problems["a history that does not replay"].append(str(error)[:500])
