from dtpg.model import history


async def relay(ctx, text):
    return await ctx.call_activity(echo, input=text)


def echo(ctx, text):
    return text


def test_large_payloads_are_compressed_with_lz4_where_the_server_has_it(hub):
    methods = hub.value("select enumvals from pg_settings where name = 'default_toast_compression'")
    hub.serve(relay, activities=[echo])
    text = "order line " * 10_000
    assert hub.output(hub.start(relay, text)) == text
    used = hub.rows(
        """select pg_column_compression(input) from dtpg._instances
           union select pg_column_compression(output) from dtpg._instances
           union select pg_column_compression(events) from dtpg.history"""
    )
    assert used == [("lz4" if "lz4" in methods else "pglz",)]


def test_a_short_turn_is_stored_in_half_its_size_and_reads_the_same_everywhere(hub):
    hub.serve(relay, activities=[echo])
    value = {"text": "".join(history.ABBREVIATED) + "\x01", "n": 1}
    assert hub.output(hub.start(relay, value)) == value
    hub.output(hub.start(relay, {"text": "plain", "n": 2}))
    turns = hub.rows(
        "select events, dtpg.expand_events(events)::text from dtpg.history order by key"
    )
    assert [history.expand_turn(stored) for stored, _ in turns] == [full for _, full in turns]
    assert all(2 * len(stored) < len(full) for stored, full in turns[-2:])
    payloads = hub.rows("select payload from dtpg.history_events where type = 'TaskCompleted'")
    assert (value,) in payloads
