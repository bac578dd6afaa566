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
