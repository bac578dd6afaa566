"""Each field that a worker writes in binary arrives in the field of that name."""

import json

import msgspec

from dtpg.model.exchange import Actions, Batch, Call, Report, RewindInfo, Turn
from dtpg.model.history import ActivityOptions
from dtpg.store.bulk import encode_bulk


def arrived(hub, batch):
    result = hub.db.pgconn.exec_params(
        b"select to_json($1::dtpg.bulk)", [encode_bulk(batch)], None, [1]
    )
    return json.loads(result.get_value(0, 0))


def test_every_field_arrives_under_its_name(hub):
    call = Call(1, "näme", "v", '"\\"', -3, ActivityOptions(timeout=2.5), eager=True)
    turn = Turn(
        2**40,
        3,
        4,
        "events",
        5,
        sticky=True,
        status="failed",
        output="out",
        failure="why",
        calls=[call],
    )
    turn.custom_status, turn.unread_events, turn.awaited_events = "", {"a": 1}, {}
    turn.rewind, turn.actions = RewindInfo(retryable=True, tasks=[6]), Actions(cancels=[7])
    turn.folded, result = [Report(2**40, 8, 9, 10)], Report(11, 12, 13, 14, "15")
    bulk = arrived(hub, Batch(turns=[turn], results=[result]))

    sent = msgspec.to_builtins(turn)
    assert set(Turn.__struct_fields__) - set(sent) == {"looked", "recorded"}
    assert bulk["folded"] == [sent.pop("folded")[0] | {"payload": None}]
    assert bulk["turns"] == [sent]
    assert bulk["results"] == [msgspec.to_builtins(result)]
    assert (sorted(bulk["keys"]), bulk["are_steps"]) == ([11, 2**40], False)
