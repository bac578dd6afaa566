"""Frequent calls are prepared on direct connections. These tests never go through a pooler."""

from contextlib import closing

import pytest

import dtpg
from dtpg.store.connect import connect
from dtpg.store.sandbox import changed_url
from dtpg.store.session import Session
from tests.support.direct import DirectWorker

FORGETFUL = """
create function forget() returns trigger language plpgsql as $$
begin
    execute 'deallocate all';
    return null;
end $$;
create trigger forget after insert on dtpg._instances for each row
    when (new.instance_id = 'forget') execute function forget()
"""


def test_a_worker_takes_a_lost_statement_for_a_lost_connection(direct_url):
    worker = DirectWorker(direct_url)
    with worker.session:
        worker.exchange()
        worker.session.rows("deallocate all")
        with pytest.raises(dtpg.DatabaseUnavailableError, match="does not exist"):
            worker.exchange()


def test_a_client_goes_on_after_its_statement_is_lost(direct_url):
    with connect(direct_url) as db, dtpg.Client(direct_url) as client:
        db.execute(FORGETFUL)
        client.schedule_new_orchestration("Order", instance_id="forget")
        for _ in range(3):
            client.schedule_new_orchestration("Order")
        assert len(client.get_all_orchestration_states()) == 4


def test_a_notification_in_another_encoding_breaks_no_listener(direct_url):
    latin = changed_url(direct_url, client_encoding="LATIN1")
    with Session(latin, "dtpg", "test", 30) as session, connect(direct_url) as other:
        session.listen(["news"])
        other.execute("notify news, 'é'")
        with closing(session.notifications(30)) as arriving:
            assert next(arriving)[0] == "news"
