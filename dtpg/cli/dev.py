"""`dev`: a server that keeps its data, the dashboard, and workers that reload."""

import os
import shlex
import signal
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from dtpg.cli import schema_option
from dtpg.model.errors import ConfigurationError

_RUN_COMMAND = Path(__file__).parent.with_name("__main__.py")
_RUN_WORKER = Path(__file__).with_name("dev_worker.py")


def dev(
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TARGET]...", help="Workers to run, each in its own process."),
    ] = None,
    data: Annotated[
        Path, typer.Option(metavar="FOLDER", help="Where the server keeps its data.")
    ] = Path(".dtpg"),
    port: Annotated[int, typer.Option(min=1, max=65535, help="The dashboard's.")] = 8082,
    dashboard: Annotated[bool, typer.Option(help="Serve the dashboard.")] = True,
) -> None:
    """Run a local hub, with workers that reload.

    It starts a PostgreSQL that keeps its data, and ignores every configured URL.
    """
    from dtpg.cli import output
    from dtpg.cli.serving import dashboard_server
    from dtpg.local import LocalServer
    from dtpg.local.processes import ChildProcesses, forget_variables
    from dtpg.store.migrate import migrate

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    forget_variables("DATABASE_URL", "DTPG_DATABASE_URL", "DTPG_LISTEN_URL", "PG")
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        server = stack.enter_context(LocalServer(tcp=True, home=data))
        url = server.tcp_url
        migrate(url)
        # Set rather than unset, since the environment wins over .env.
        os.environ.update(DATABASE_URL=url, DTPG_DATABASE_URL=url, DTPG_LISTEN_URL=url)
        output.note(f"PostgreSQL keeps its data in {server.home}. To use it from another shell:")
        output.say(f"export DATABASE_URL={shlex.quote(url)}")
        if schema := schema_option.given.get():
            output.say(f"export DTPG_SCHEMA={schema}")
        if dashboard:
            try:
                dashboard_server()
            except ConfigurationError as error:
                output.note(str(error))
            else:
                pages = stack.enter_context(closing(ChildProcesses()))
                pages.start(_RUN_COMMAND, os.environ, "dashboard", "--port", str(port))
        output.note("Ctrl-C stops it all.")
        if targets:
            _run_workers(targets, server.home)
        while True:
            signal.pause()


def _run_workers(targets: list[str], home: Path | None) -> None:
    """Run them for ever, anew after each change. One that has crashed waits for the next."""
    import watchfiles

    from dtpg.cli import output
    from dtpg.cli.target import split_target
    from dtpg.local.processes import ChildProcesses

    files = [Path(split_target(target)[0]).expanduser().resolve() for target in targets]
    folders = {Path.cwd(), *(file.parent for file in files if file.is_file())}
    changes = watchfiles.watch(
        *folders,
        watch_filter=watchfiles.PythonFilter(ignore_paths=[home] if home else []),
        ignore_permission_denied=True,
        rust_timeout=200,
        yield_on_timeout=True,
    )
    next(changes)  # the watch is set up before any code is read, so that no change is missed
    while True:
        with closing(ChildProcesses()) as workers:
            for target in targets:
                workers.start(_RUN_WORKER, os.environ, target)
            changed = min(path for _, path in next(filter(None, changes)))
            output.note(f"{os.path.relpath(changed)} has changed: reloading.")
