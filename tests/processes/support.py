from contextlib import suppress

import psutil


def child_pids(pid=None):
    """The live children in which that worker, or one in this process, runs activities."""
    found = set()
    for child in psutil.Process(pid).children():
        with suppress(psutil.NoSuchProcess):
            if "processes.child" in " ".join(child.cmdline()):
                found.add(child.pid)
    return found


def has_ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pids_in(folder, word):
    return {int(file.name.split()[-1]) for file in folder.glob(f"{word} *")}
