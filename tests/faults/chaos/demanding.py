"""Activities that are hard on their process: they compute, hold the GIL, or fork."""

import ctypes
import fcntl
import multiprocessing
import signal
import time
from pathlib import Path

GIL_FILE = "gil"
"""The GIL is held for as long as someone has this file locked."""
_CRUNCH_SECONDS = 3
_CHILD_SECONDS = 15

_forking = multiprocessing.get_context("fork")


def crunch():
    time.sleep(0.3)  # so that all have begun before any competes for the GIL
    ends = time.monotonic() + _CRUNCH_SECONDS
    while time.monotonic() < ends:
        sum(n * n for n in range(2000))


def hold_gil():
    with Path(GIL_FILE).open() as file:
        ctypes.PyDLL(None).flock(file.fileno(), fcntl.LOCK_SH)


def _end_in_time():
    """No child stays for good: not one that ignores SIGTERM, nor one whose worker was killed."""
    signal.alarm(_CHILD_SECONDS)


def _linger():
    _end_in_time()
    while True:
        signal.pause()


def _verdict(began):
    return "hung" if time.monotonic() - began >= _CHILD_SECONDS else "ended"


def pool():
    began = time.monotonic()
    with _forking.Pool(2, _end_in_time) as processes:
        assert processes.map(abs, [-1, -2]) == [1, 2]
        processes.apply_async(time.sleep, [_CHILD_SECONDS])  # leaving has to terminate it
        time.sleep(0.05)
    return _verdict(began)


def terminate():
    began = time.monotonic()
    for delay in (0, 0.05):  # also before the child has run any code of its own
        process = _forking.Process(target=_linger)
        process.start()
        time.sleep(delay)
        process.terminate()
        process.join()
    return _verdict(began)


ACTIVITIES = {found.__name__: found for found in (crunch, hold_gil, pool, terminate)}
