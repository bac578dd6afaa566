"""What the forms do. Each is one call of the client, whose refusals reach the visitor."""

from datetime import timedelta
from functools import partial

from starlette.responses import Response

from dtpg.dashboard import inputs
from dtpg.dashboard.visit import Visit
from dtpg.model.entities import EntityInstanceId
from dtpg.model.errors import InvalidArgumentError, OrchestrationStateError
from dtpg.model.filters import Kind
from dtpg.model.schedules import CatchUp, Overlap


def _unknown(visit: Visit) -> InvalidArgumentError:
    return InvalidArgumentError(f"This page has no action {visit.form.get('action', '')!r:.60}.")


def start(visit: Visit) -> Response:
    form = visit.form
    if form.get("action") != "start":
        raise _unknown(visit)
    instance_id = visit.client.schedule_new_orchestration(
        inputs.required(form, "name"),
        input=inputs.payload(form, "input"),
        instance_id=inputs.typed(form, "instance_id"),
        version=inputs.typed(form, "version"),
        priority=inputs.integer(form, "priority", -9, 9),
    )
    return visit.go_to("instance", id=instance_id)


def manage_instance(visit: Visit) -> Response:
    client, form = visit.client, visit.form
    instance_id = inputs.linked(visit.query, "id")
    reason = form.get("reason", "").strip() or None
    match form.get("action"):
        case "raise":
            event, data = inputs.required(form, "event"), inputs.payload(form, "data")
            client.raise_orchestration_event(instance_id, event, data=data)
        case "cancel":
            client.cancel_orchestration(instance_id, reason=reason)
        case "terminate":
            client.terminate_orchestration(instance_id, output=reason)
        case "suspend":
            client.suspend_orchestration(instance_id, reason=reason)
        case "resume":
            client.resume_orchestration(instance_id)
        case "rewind":
            client.rewind_orchestration(instance_id, reason=reason, force="force" in form)
        case "restart":
            instance_id = client.restart_orchestration(
                instance_id, restart_with_new_instance_id="replace" not in form
            )
        case "purge":
            if not client.purge_orchestration(instance_id).deleted_instance_count:
                raise OrchestrationStateError(
                    f'Nothing was purged: "{instance_id}" has not ended, or is gone already.'
                )
            return visit.go_to("instances")
        case _:
            raise _unknown(visit)
    return visit.go_to("instance", id=instance_id)


def signal(visit: Visit) -> Response:
    form = visit.form
    if form.get("action") != "signal":
        raise _unknown(visit)
    if "id" in visit.query:
        entity = EntityInstanceId.parse(inputs.linked(visit.query, "id"))
    else:
        entity = EntityInstanceId(inputs.required(form, "entity"), inputs.required(form, "key"))
    visit.client.signal_entity(
        entity, inputs.required(form, "operation"), inputs.payload(form, "input")
    )
    return visit.go_to("entity", id=entity)


def manage_schedule(visit: Visit) -> Response:
    client, form = visit.client, visit.form
    match form.get("action"):
        case "save":
            schedule_id = inputs.required(form, "schedule_id")
            old = next((one for one in client.schedules() if one.schedule_id == schedule_id), None)
            client.create_schedule(
                schedule_id,
                inputs.required(form, "name"),
                cron=inputs.typed(form, "cron"),
                interval=inputs.seconds(form, "interval"),
                timezone=inputs.typed(form, "timezone") or "UTC",
                input=inputs.payload(form, "input"),
                overlap=inputs.choice(form, "overlap", Overlap),
                catch_up=inputs.choice(form, "catch_up", CatchUp),
                version=inputs.typed(form, "version"),
                priority=inputs.integer(form, "priority", -9, 9),
                # The form has no fields for these, so it must not clear them.
                start_at=old.start_at if old else None,
                end_at=old.end_at if old else None,
                tags=old.tags if old else None,
                require=old.require if old else None,
                tenant=old.tenant if old else None,
            )
        case "pause":
            client.pause_schedule(inputs.linked(visit.query, "id"))
        case "resume":
            client.resume_schedule(inputs.linked(visit.query, "id"))
        case "delete":
            client.delete_schedule(inputs.linked(visit.query, "id"))
        case "trigger":
            run_id = client.trigger_schedule(inputs.linked(visit.query, "id"))
            return visit.go_to("instance", id=run_id)
        case _:
            raise _unknown(visit)
    return visit.go_to("schedules")


def manage_limit(visit: Visit) -> Response:
    form, query = visit.form, visit.query
    kind = inputs.choice(query if "kind" in query else form, "kind", Kind)
    name = inputs.linked(query, "name") if "name" in query else inputs.required(form, "name")
    whom = (query if "kind" in query else form).get("whom")
    is_for_tenants = whom in ("each tenant", "one tenant")
    tenant = None
    if whom == "one tenant":  # a link leaves out the "" of the work with no tenant
        tenant = query.get("tenant", "") if "kind" in query else inputs.required(form, "tenant")
    elif inputs.typed(form, "tenant"):
        raise InvalidArgumentError('A tenant is given, so choose "one tenant", or clear it.')
    client = visit.client
    match form.get("action"):
        case "save":
            per = inputs.seconds(form, "per")
            save = (
                partial(client.set_tenant_limit, tenant=tenant)
                if is_for_tenants
                else client.set_limit
            )
            save(
                kind,
                name,
                concurrency=inputs.integer(form, "concurrency"),
                rate=inputs.integer(form, "rate", 1),
                per=timedelta(seconds=1) if per is None else per,
            )
        case "delete" if is_for_tenants:
            client.remove_tenant_limit(kind, name, tenant=tenant)
        case "delete":
            client.remove_limit(kind, name)
        case _:
            raise _unknown(visit)
    return visit.go_to("limits")
