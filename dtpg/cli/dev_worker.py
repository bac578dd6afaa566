"""One worker process of `dtpg dev`."""

import os
import sys

from dtpg.cli.output import note
from dtpg.cli.serving import log_to_terminal
from dtpg.cli.target import load_worker
from dtpg.model.errors import DtpgError
from dtpg.settings import load_schema
from dtpg.store.migrate import migrate
from dtpg.worker.worker import config_of, redirect


def main(target: str) -> None:
    url = os.environ["DTPG_DATABASE_URL"]
    # Cached bytecode goes by whole seconds, and could hide a quick second edit.
    sys.dont_write_bytecode = True
    try:
        worker = load_worker(target)
        log_to_terminal("info")
        redirect(worker, url, longest_drain=1.0)  # a reload should not wait long
        if (schema := config_of(worker).settings.hub_schema) != load_schema():
            migrate(url, schema=schema)
        worker.run()
    except DtpgError as error:
        note(f"Error: {error}")


if __name__ == "__main__":
    main(sys.argv[1])
