"""What tests do to a database that nothing else may: create it, move its clock, reroute work."""

import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from urllib.parse import quote, urlencode

from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from dtpg.store.connect import connect
from dtpg.store.session import Session


@contextmanager
def scratch_database(
    server_url: str, template_url: str | None = None, options: str = "encoding 'UTF8'"
) -> Iterator[str]:
    """Create a database, empty or a copy of another, give its URL, and drop it."""
    name = f"dtpg_test_{secrets.token_hex(6)}"
    template = conninfo_to_dict(template_url)["dbname"] if template_url else "template0"
    with connect(server_url) as admin:
        admin.execute(f"create database {name} template {template} {options}")
    try:
        yield changed_url(server_url, dbname=name)
    finally:
        with connect(server_url) as admin:
            admin.execute(f"drop database {name} with (force)")


def changed_url(url: str, **changes: str | int) -> str:
    """Return the URL with other libpq parameters, in a form that other drivers read too."""
    parts = {key: str(value) for key, value in conninfo_to_dict(url, **changes).items()}
    user, password, dbname = (
        quote(parts.pop(name, ""), safe="") for name in ("user", "password", "dbname")
    )
    login = f"{user}:{password}@" if password else f"{user}@" if user else ""
    query = urlencode(parts, quote_via=quote, safe="/")
    return f"postgresql://{login}/{dbname}?{query}".removesuffix("?")


class PendingWork(NamedTuple):
    """What a test's hub has yet to do."""

    is_busy: bool
    """Something runs, is due, or waits for a worker that is there."""
    next_due_in: timedelta | None
    work: tuple[str, str] | None
    """The kind and name of one item that keeps it busy."""


class Clock:
    """Moves the time of a test's hub."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._offset = timedelta(0)

    def now(self) -> datetime:
        now: datetime = self._session.rows("select dtpg.now()")[0][0]
        return now.astimezone(UTC)

    def advance(self, by: timedelta) -> None:
        """Leases move along, or every worker would be taken for dead."""
        self._offset += by
        self._session.rows(
            f"""
            create or replace function dtpg.now() returns timestamptz language sql stable
                as $$ select statement_timestamp() + {_interval(self._offset)} $$;
            update dtpg._workers
            set seen_at = seen_at + {_interval(by)}, steady_since = steady_since + {_interval(by)};
            select dtpg.announce_maintenance()
            """
        )

    def pending_work(self, ignored_activities: Collection[str] = ()) -> PendingWork:
        """An ignored activity counts until one of its name has begun, which may take every slot."""
        [(work, is_due, seconds)] = self._session.script(
            """
            set local jit = off;  -- compiling this takes far longer than running it
            select (select array[w.kind::text, w.name] from dtpg.work w, dtpg._workers l
                    where dtpg.may_take(l, w.kind, w.name, w.version, 'none', w.require)
                      and (w.worker_id is not null or not dtpg.is_gated(w.history)
                           or dtpg.room_for(w.kind, w.name) is distinct from 0)
                      and not (w.kind = 'activity' and w.name = any ({ignored}::text[])
                               and exists (select from dtpg.claimed_items
                                           where (kind, name) = (w.kind, w.name)))
                    limit 1),
                   least(due_at, (select due_at from dtpg.retention_scan)) <= dtpg.now()
                      and exists (select from dtpg._workers),
                   extract(epoch from greatest(due_at, dtpg.now()) - dtpg.now())::float8
                       + case when due_at is not null then 0 end
            from (select least((select min(due_at) from dtpg.timers),
                               (select min(due_at) from dtpg.work_items),
                               (select min(due_at) from dtpg.promotions),
                               (select min(next_at) from dtpg._schedules),
                               (select min(due_at) from dtpg.start_requests),
                               (select dtpg.now() + make_interval(secs => min(dtpg.rate_wait(l)))
                                from dtpg._limits l, unnest(dtpg.cursors_of(l.kind, l.name))),
                               dtpg.next_send_at()) as due_at) d
            """,
            ignored=list(ignored_activities),
        )
        due_in = None if seconds is None else timedelta(seconds=seconds)
        return PendingWork(bool(work or is_due), due_in, work and (work[0], work[1]))


def reserve_activities(session: Session, names: Collection[str], worker_name: str) -> None:
    """Take these activities from every worker, and from each later one that has another name.

    A mock stands for every worker, so its calls need no labels, and a pin to or from it is dropped.
    """
    session.script(
        """
        create or replace function dtpg.withhold_mocked() returns trigger language plpgsql as $$
        declare
            v_name text;
        begin
            foreach v_name in array tg_argv loop
                new.filters := new.filters #- array['activity', v_name];
                new.refused := jsonb_set(new.refused, array['activity', v_name], '[]');
            end loop;
            return new;
        end $$;
        create or replace trigger withhold_from_new before insert on dtpg._workers
            for each row when (new.name <> {worker}) execute function dtpg.withhold_mocked({names});
        create or replace trigger withhold_from_present before update of filters on dtpg._workers
            for each row execute function dtpg.withhold_mocked({names});
        update dtpg._workers set filters = filters;

        create or replace function dtpg.route_to_mock() returns trigger language plpgsql as $$
        declare
            v_queue dtpg.queues;
        begin
            select * into v_queue from dtpg.queues where id = new.queue_id;
            if v_queue.name = any (tg_argv[1:]) then
                v_queue.require := jsonb_build_object();
            elsif not exists (select from dtpg._workers
                              where to_jsonb(worker_id) = new.options -> 'pin'
                                and name = tg_argv[0]) then
                return new;
            end if;
            new.options := new.options - 'pin';
            new.queue_id := dtpg.queue_for('activity', v_queue.name, v_queue.version,
                                           v_queue.priority, dtpg.unpinned(v_queue.require));
            return new;
        end $$;
        create or replace trigger route_to_mock before insert or update of options
            on dtpg.work_items for each row when (new.task <> 0)
            execute function dtpg.route_to_mock({worker}, {names});
        update dtpg.work_items set options = options where ctid = any (array(
            select ctid from dtpg.work_items where task <> 0 and worker_id is null
            for update skip locked))
        """,
        worker=worker_name,
        names=sql.SQL(", ").join(map(sql.Literal, names)),
    )


def _interval(duration: timedelta) -> str:
    # In hours, minutes and seconds: a day would follow the session's daylight saving.
    return f"make_interval(secs => {duration.total_seconds():f})"
