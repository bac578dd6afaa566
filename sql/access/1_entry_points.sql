-- Every function and view that a role other than the schema's owner may use, and who may.
create view dtpg.entry_points as
select unnest(access) as access, name
from (values
    ('{worker, client, monitor}'::text[], '{schema_version, read_histories}'::text[]),
    ('{worker}', '{register_worker, heartbeat, renew_lease, poll, reconcile, is_needed, unregister_worker}'),
    ('{worker}', '{exchange, apply_batch}'),
    ('{worker}', '{refuse_commit, complete_in_transaction, refuse_route}'),
    ('{worker}', '{mark_transaction, lost_claims, end_stale_transactions, end_stale_as_owner, report_stuck}'),
    ('{worker}', '{read_origins, count_sdk_deaths}'),
    ('{client, monitor}', '{query_ended}'),
    ('{client, monitor}', '{limits, limit_use, room_for, schedules, retention}'),
    ('{client, monitor}', '{tenant_backlog, read_tenant_backlog, read_tenant_limits}'),
    ('{worker, client}', '{send_notifications, flush_on_commit}'),
    ('{worker, client}', '{count_references, reserve_payload, confirm_payload, release_payloads}'),
    ('{worker, client}', '{has_payloads_in, unwanted_payloads, forget_payloads}'),
    ('{client}', '{resume_deletions, has_undeleted_payloads}'),
    ('{client}', '{submit, request, request_in_transaction, join_flood}'),
    ('{client}', '{start_orchestration, raise_event, signal_entity}'),
    ('{client}', '{raise_or_start, debounce}'),
    ('{client, monitor}', '{read_states, query_states, query_entities, read_backlog}'),
    ('{client, monitor}', '{demand, worker_demand}'),
    ('{client, monitor}', '{diagnose, stranded_by}'),
    ('{worker, client, monitor}', '{worker_health}'),
    ('{client, monitor}', '{backlog, workers, instances, history_events, entities, dead_letters}'),
    ('{client, monitor}', '{browse_hub, browse_routes, browse_entities, browse_dead_letters}'),
    ('{client, monitor}', '{browse_instances, browse_instance, browse_tasks}'),
    -- A view reads tables with its owner's rights, but calls functions with its reader's.
    ('{client, monitor}', '{now, has_ended, is_live, covers, declares, filters_of, expand_events}'),
    ('{worker}', '{worker_access}'),
    ('{client}', '{client_access}'),
    ('{monitor}', '{monitor_access}')
) listed (access, names), unnest(names) name;

-- The right to call one of these is the record that a role has that access. Unlike a row in a
-- table, it follows the role through a rename, `drop owned`, a dump and a restore.
create function dtpg.worker_access() returns boolean language sql immutable return true;
create function dtpg.client_access() returns boolean language sql immutable return true;
create function dtpg.monitor_access() returns boolean language sql immutable return true;
