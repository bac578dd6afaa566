"""Holds what the scenarios expect against the ledger and the database, and names each loss."""

from collections import Counter, defaultdict

from tests.faults.chaos import bursts

RAN_AGAIN = "an activity of a worker that was only busy ran again"
FORK_HUNG = "a forking activity hung"
EVENT_UNREAD = "an accepted event was not read"
NEVER_RAN = "an unawaited activity never ran"
ACTIVITY_OUTLIVED = "an activity outlived the termination of its id"
CHILD_OUTLIVED = "a child outlived the termination of its parent's id"
APPLIED_TWICE = "a start or an event applied twice"
HIT_SUCCESSOR = "an event or a termination reached a successor"


def losses(db, expected, ledger):
    """Returns what was found, by the kind of loss."""
    # An activity may run twice for one task, so tasks are counted by their idempotency keys.
    tasks = defaultdict(dict)
    for run in ledger:
        tasks[run.name, run.instance_id][run.key] = run.details
    endings = {
        instance_id: ending
        for instance_id, *ending in db.execute(
            "select instance_id, status, output from dtpg.instances where instance_id = any (%s)",
            [list(expected.forks | expected.starts | expected.successors)],
        )
    }
    runs = Counter((r.instance_id, r.key) for r in ledger if r.instance_id in expected.computations)
    reads = Counter(
        (instance_id, number)
        for (name, instance_id), handled in tasks.items()
        if name == "handle"
        for numbers in handled.values()
        for number in numbers
    )
    receipts = [(i, len(tasks["receipt", i]), due) for i, due in expected.receipts.items()]
    live_children = db.execute(
        "select instance_id from dtpg.instances "
        "where parent_instance_id = any (%s) and completed_at is null",
        [list(expected.terminated_parents)],
    )
    found = {
        RAN_AGAIN: [task for task, count in runs.items() if count > 1],
        FORK_HUNG: [
            *(run.instance_id for run in ledger if run.details == "hung"),
            *(i for i in expected.forks if endings.get(i, ["lost"])[0] != "completed"),
        ],
        EVENT_UNREAD: sorted(expected.events - reads.keys()),
        bursts.DEBOUNCE_WRONG: bursts.wrong_debounces(db, expected.debounces),
        NEVER_RAN: [(i, ran, due) for i, ran, due in receipts if ran < due],
        ACTIVITY_OUTLIVED: [i for i, ran, due in receipts if ran and not due],
        CHILD_OUTLIVED: live_children.fetchall(),
        APPLIED_TWICE: [
            *(event for event, count in reads.items() if count > 1),
            *(i for i, ran, due in receipts if ran > due > 0),
            *(i for i in expected.starts if i in endings or len(tasks["charge", i]) > 1),
        ],
        HIT_SUCCESSOR: [
            (i, endings.get(i))
            for i in expected.successors
            if endings.get(i) != ["completed", "successor"]
        ],
    }
    return {loss: examples for loss, examples in found.items() if examples}
