"""The command that serves Microsoft's Durable Task SDKs."""

from pathlib import Path
from typing import Annotated

import typer

from dtpg.cli.options import DatabaseUrl
from dtpg.cli.serving import log_to_terminal
from dtpg.model.errors import ConfigurationError


def gateway(
    host: Annotated[
        str, typer.Option(help="Any but a loopback address needs DTPG_GATEWAY_TOKEN and TLS.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="Where to listen.")] = 4001,
    hub: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[:SCHEMA][=URL]",
            help="A task hub to serve in place of `default`. May be repeated.",
        ),
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The certificate chain, in PEM.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Its private key, in PEM.")
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Listen on a network without a token or TLS.")
    ] = False,
    drain_timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for workers on exit.")
    ] = 25,
    database_url: DatabaseUrl = None,
) -> None:
    """Serve workers and clients of Microsoft's Durable Task SDKs."""
    try:
        from dtpg.gateway import load_config, serve
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"The gateway needs {error.name}. Install dtpg with its `gateway` extra: "
            'pip install "dtpg[gateway]"'
        ) from None
    config = load_config(
        host=host,
        port=port,
        hubs=hub or (),
        database_url=database_url,
        tls_cert=tls_cert,
        tls_key=tls_key,
        insecure=insecure,
        drain_timeout=drain_timeout,
    )
    log_to_terminal("info")
    serve(config)
