"""Runs the dashboard on a port of its own."""

import socket

import uvicorn

from dtpg.dashboard.app import create_app
from dtpg.dashboard.guards import configured_token, is_loopback
from dtpg.dashboard.rendering import compile_templates
from dtpg.model.errors import ConfigurationError


def serve(
    database_url: str | None = None,
    *,
    schema: str | None = None,
    host: str = "127.0.0.1",
    port: int = 8082,
    read_only: bool = False,
    token: str | None = None,
) -> None:
    """Print the dashboard's address, and serve it until SIGINT or SIGTERM.

    Any host but a loopback address needs `token` or `DTPG_DASHBOARD_TOKEN`. Port 0 is any free one.
    """
    if configured_token(token) is None and not is_loopback(host):
        raise ConfigurationError(
            f'On "{host}" other machines could use the dashboard, so it needs a token. Set '
            "DTPG_DASHBOARD_TOKEN to a long random text, such as `openssl rand -hex 32` prints."
        )
    app = create_app(database_url, schema=schema, read_only=read_only, token=token)
    compile_templates()
    with _listen(host, port) as listener:
        address = f"[{host}]" if ":" in host else host
        print(f"The dashboard is at http://{address}:{listener.getsockname()[1]}/", flush=True)
        config = uvicorn.Config(
            app, log_config=None, access_log=False, server_header=False, timeout_graceful_shutdown=3
        )
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise ConfigurationError(
            f"The dashboard cannot listen on {host}, port {port}: {error}. Choose another."
        ) from None
    # Connections inherit it. Without it, a reply's body waits 40 ms for the headers' receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
