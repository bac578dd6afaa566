from dtpg.store.connect import connect
from dtpg.store.migrate import migrate
from tests.support.hub import Hub


def test_an_instance_that_the_first_release_started_gets_none_and_not_the_default(empty_url):
    async def report(ctx, days=7):
        return days

    migrate(empty_url, until="0001")
    with connect(empty_url) as connection:
        connection.execute("select dtpg.start_orchestration('report', instance_id => 'old')")
    migrate(empty_url)
    with Hub(empty_url) as hub:
        hub.serve(report)
        new = hub.client.schedule_new_orchestration(report)
        assert (hub.output("old"), hub.output(new)) == (None, 7)
