"""A hub with real workers in this process."""

import pytest

import dtpg
from dtpg.store.connect import connect
from dtpg.testing import TaskHub
from tests.support.programs import eventually


class Shortcuts:
    """Over `self.client`, which is dtpg's or the Python SDK's."""

    def start(self, orchestrator, input=None, **options):
        return self.client.schedule_new_orchestration(orchestrator, input=input, **options)

    def state(self, instance_id):
        return self.client.get_orchestration_state(instance_id)

    def wait(self, instance_id):
        """Its final state. Unlike `TaskHub.finish`, this leaves the clock alone."""
        return self.client.wait_for_orchestration_completion(instance_id, timeout=20)

    def output(self, instance_id):
        state = self.wait(instance_id)
        assert state.runtime_status.name == "COMPLETED", state.failure_details
        return state.get_output()


class Hub(Shortcuts, TaskHub):
    """What users get as `task_hub`, and a look into the database."""

    replays = False  # it adds a trigger, and some of these tests are nondeterministic on purpose

    def __init__(self, url, schema=None):
        super().__init__(url, schema=schema)
        self.db = self._cleanup.enter_context(connect(url))
        self.db.prepare_threshold = None  # the URL may lead through a pooler

    def rows(self, query, *parameters):
        cursor = self.db.execute(query, parameters or None)
        return cursor.fetchall() if cursor.description is not None else []

    def value(self, query, *parameters):
        [(value,)] = self.rows(query, *parameters)
        return value

    def count(self, table):
        return self.value(f"select count(*) from dtpg.{table}")

    def is_empty(self, *tables):
        """In one statement, so that a row on its way from one table to another is not missed."""
        return not self.rows(" union all ".join(f"select from dtpg.{table}" for table in tables))

    def serve(self, *orchestrators, activities=(), entities=(), **options):
        """Start a worker that hosts these functions under their own names."""
        worker = dtpg.Worker(**options)
        for orchestrator in orchestrators:
            worker.add_orchestrator(orchestrator)
        for activity in activities:
            worker.add_activity(activity)
        for entity in entities:
            worker.add_entity(entity)
        return self.host(worker)

    def waiting_for(self, instance_id, kind, name=None):
        """Wait until the instance waits for such a thing, and return that wait."""

        def find():
            waits = self.state(instance_id).waiting_on
            return next((w for w in waits if w.kind == kind and name in (None, w.name)), None)

        return eventually(find)

    def events(self, instance_id, event_type=dtpg.HistoryEvent):
        events = self.client.get_orchestration_history(instance_id)
        return [event for event in events if isinstance(event, event_type)]

    def route(self, kind, name, version=None):
        rows = self.client.backlog()
        return next((r for r in rows if (r.kind, r.name, r.version) == (kind, name, version)), None)


@pytest.fixture
def hub(url):
    with Hub(url) as fresh:
        yield fresh
