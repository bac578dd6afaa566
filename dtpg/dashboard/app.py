"""The ASGI app: which address leads where, and what an error looks like."""

import contextlib
import math
from collections.abc import AsyncIterator, Callable

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from dtpg.client.admin import DashboardClient
from dtpg.dashboard import actions, dead_letters, inputs, instance, metrics, pages
from dtpg.dashboard.guards import Guard, configured_token
from dtpg.dashboard.readings import Readings
from dtpg.dashboard.rendering import render
from dtpg.dashboard.visit import Visit
from dtpg.model import errors
from dtpg.model.at_rest import Keys, StoreUrl
from dtpg.sealing.sealer import PayloadCodec

Handler = Callable[[Visit], Response]


def _metrics(visit: Visit) -> Response:
    return Response(metrics.Metrics(visit.readings).text(), media_type=metrics.CONTENT_TYPE)


_HANDLERS: dict[str, dict[str, Handler]] = {
    "/": {"GET": pages.routing_map},
    "/instances": {"GET": pages.instances, "POST": actions.start},
    "/instance": {"GET": instance.page, "POST": actions.manage_instance},
    "/payload": {"GET": instance.download},
    "/workers": {"GET": pages.workers},
    "/entities": {"GET": pages.entities, "POST": actions.signal},
    "/entity": {"GET": pages.entity, "POST": actions.signal},
    "/schedules": {"GET": pages.schedules, "POST": actions.manage_schedule},
    "/limits": {"GET": pages.limits, "POST": actions.manage_limit},
    "/dead-letters": {"GET": dead_letters.page, "POST": dead_letters.manage},
    "/metrics": {"GET": _metrics},
}
_STATUSES: tuple[tuple[type[Exception], int, str], ...] = (
    (errors.ConfigurationError, 503, "The hub cannot be reached"),
    (LookupError, 404, "Not found"),
    (ValueError, 400, "That did not work"),
    (errors.OrchestrationStateError, 409, "That did not work"),
    (errors.OrchestrationAlreadyExistsError, 409, "That did not work"),
    (errors.PermissionDeniedError, 403, "Not allowed"),
    (errors.DtpgError, 503, "The hub cannot be reached"),
)


def create_app(
    database_url: str | None = None,
    *,
    schema: str | None = None,
    read_only: bool = False,
    token: str | None = None,
    encryption_keys: Keys | None = None,
    payload_store: StoreUrl | None = None,
    codec: PayloadCodec | None = None,
) -> Starlette:
    """Return the dashboard as an ASGI app, to run by itself or to mount under any prefix.

    Without `token` or `DTPG_DASHBOARD_TOKEN` it answers only this machine, on localhost.
    It connects on first use. Where its lifespan is not run, `app.state.close()` disconnects.
    """
    guard = Middleware(Guard, token=configured_token(token), read_only=read_only)
    client = DashboardClient(
        database_url,
        schema=schema,
        encryption_keys=encryption_keys,
        payload_store=payload_store,
        codec=codec,
    )
    readings = Readings(client)

    def route(path: str, handlers: dict[str, Handler]) -> Route:
        async def endpoint(request: Request) -> Response:
            readings.keep_sampling()
            is_write = request.method == "POST"
            form = await inputs.read_form(request) if is_write else {}
            visit = Visit(client, readings, read_only, request.query_params, form)
            return await run_in_threadpool(handlers["POST" if is_write else "GET"], visit)

        return Route(path, endpoint, methods=list(handlers))

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        readings.keep_sampling(math.inf)
        yield
        await run_in_threadpool(readings.close)

    app = Starlette(
        routes=[
            *(route(path, handlers) for path, handlers in _HANDLERS.items()),
            Mount("/static", StaticFiles(packages=[("dtpg.dashboard", "static")])),
        ],
        middleware=[guard],
        exception_handlers={errors.DtpgError: _explain},
        lifespan=lifespan,
    )
    app.state.close = readings.close
    return app


def _explain(_: Request, error: Exception) -> Response:
    status, title = next((s, t) for kind, s, t in _STATUSES if isinstance(error, kind))
    return render("error", status, title=title, message=str(error), may_pass=status == 503)
