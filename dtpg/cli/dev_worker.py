"""One worker process of `dtpg dev`."""

import os
import sys

from dtpg.cli.output import note
from dtpg.cli.serving import log_to_terminal
from dtpg.cli.target import load_worker
from dtpg.model.errors import DtpgError
from dtpg.store.migrate import migrate


def main(target: str) -> None:
    url = os.environ["DTPG_DATABASE_URL"]
    # Cached bytecode goes by whole seconds, and could hide a quick second edit.
    sys.dont_write_bytecode = True
    try:
        worker = load_worker(target)
        log_to_terminal("info")
        worker._database_url = url  # even if its code names another database
        if worker._schema is not None:
            migrate(url, schema=worker._schema)
        worker._drain_timeout = min(worker._drain_timeout, 1.0)  # a reload should not wait long
        worker.run()
    except DtpgError as error:
        note(f"Error: {error}")


if __name__ == "__main__":
    main(sys.argv[1])
