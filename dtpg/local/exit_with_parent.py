"""Runs a Python file that ends when its standard input closes, as it does when its owner dies."""

import logging
import os
import runpy
import signal
import sys
import threading
import time

_GRACE_SECONDS = 3.0


def _end_with_owner() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
    # A worker whose server has gone too would spend its whole drain looking for it.
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_owner, daemon=True).start()
    if sys.argv.pop(1) == "quiet":
        logging.basicConfig(level=logging.ERROR)
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
