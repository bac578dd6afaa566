"""The gRPC server: who may call, and which hub a call is for."""

import asyncio
import hmac
import logging
import signal
from typing import Any

import grpc

from dtpg.gateway.config import DEFAULT_HUB, Config
from dtpg.gateway.hub import Context, Hub
from dtpg.model import limits
from dtpg.model.errors import ConfigurationError, DatabaseUnavailableError
from dtpg.store.session import Session

logger = logging.getLogger("dtpg.gateway")

_OPTIONS = (
    # Well past dtpg's own limits, which can say what was too large and fail only that task.
    ("grpc.max_receive_message_length", 2 * limits.TURN_BYTES),
    ("grpc.so_reuseport", 0),  # or a second gateway would silently share the port
    # Finds a frozen worker, or one whose machine has gone, within a native worker's lease.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.ping_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    # A worker that sends pings of its own is not thrown out for that.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
    # .NET and Java may have thousands of answers under way at once.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 200_000),
)


class _Router(grpc.GenericRpcHandler):
    """Checks a call's token, and passes the call to the hub that it names."""

    def __init__(self, hubs: dict[str, Hub], token: str) -> None:
        self._hubs = hubs
        self._authorization = f"Bearer {token}".encode() if token else None

    def service(self, call: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        headers = dict(call.invocation_metadata or ())
        if self._authorization is not None and not hmac.compare_digest(
            str(headers.get("authorization", "")).encode(), self._authorization
        ):
            return _refusal(
                grpc.StatusCode.UNAUTHENTICATED,
                "Send the gateway's token in the header `authorization: Bearer <token>`.",
            )
        name = str(headers.get("taskhub") or DEFAULT_HUB)
        if (hub := self._hubs.get(name.lower())) is None:
            return _refusal(
                grpc.StatusCode.NOT_FOUND,
                f'This gateway serves no task hub "{name[:100]}". Name it with --hub.',
            )
        return hub.handlers.get(call.method)


def _refusal(code: grpc.StatusCode, message: str) -> "grpc.RpcMethodHandler[Any, Any]":
    """As a stream's handler, it answers without reading the request."""

    async def refuse(_: object, context: Context) -> None:
        await context.abort(code, message)

    return grpc.stream_stream_rpc_method_handler(refuse)


def serve(config: Config) -> None:
    """Serve until SIGTERM or Ctrl-C, then let the workers finish what they hold."""
    asyncio.run(_serve(config))


async def _serve(config: Config) -> None:
    hubs = {name: Hub(*address) for name, address in config.hubs.items()}
    for name, hub in hubs.items():
        await asyncio.to_thread(_check, name, hub)
    server = grpc.aio.server(handlers=[_Router(hubs, config.token)], options=_OPTIONS)
    port = _bind(server, config)
    is_stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, is_stopping.set)
    await server.start()
    logger.info(
        "The gateway is serving %s at %s://%s:%d",
        *(", ".join(hubs), "https" if config.tls else "http"),
        *(config.address.rpartition(":")[0], port),
    )
    await is_stopping.wait()
    logger.info("The gateway is waiting for its workers to finish what they hold")
    await asyncio.gather(*(hub.workers.drain(config.drain_timeout) for hub in hubs.values()))
    await server.stop(grace=0.5)
    for hub in hubs.values():
        await hub.client.close()


def _check(name: str, hub: Hub) -> None:
    """A refused login or a wrong schema ends the gateway. An outage does not."""
    try:
        Session(
            hub.settings.conninfo,
            hub.settings.hub_schema,
            "dtpg gateway",
            hub.settings.call_timeout,
        ).close()
    except DatabaseUnavailableError as error:
        logger.warning('The hub "%s" cannot be reached yet. %s', name, error)


def _bind(server: grpc.aio.Server, config: Config) -> int:
    try:
        if config.tls is None:
            return server.add_insecure_port(config.address)
        return server.add_secure_port(config.address, grpc.ssl_server_credentials([config.tls]))
    except RuntimeError:
        or_tls = ", or the certificate and key are not a PEM pair" if config.tls else ""
        raise ConfigurationError(
            f"The gateway cannot listen on {config.address}. The port is taken, or the address "
            f"is not this machine's{or_tls}."
        ) from None
