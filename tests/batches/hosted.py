"""Batch activities that a child process can import."""

import os
import signal
import time
from pathlib import Path


def work(ctx, commands: list[str]) -> list[str | Exception]:
    by_command = dict(zip(commands, ctx.items, strict=True))
    for command, item in by_command.items():
        item.heartbeat(command)
    if "raise" in commands:
        raise ValueError("on purpose")
    if "die" in commands or ("die once" in commands and by_command["die once"].attempt == 1):
        os.kill(os.getpid(), signal.SIGKILL)
    if "await cancellation" in commands:
        Path("began").touch()
        while not by_command["await cancellation"].cancelled:
            time.sleep(0.01)
    if "hang" in commands:
        Path("hanging").touch()
        time.sleep(3600)
    return [
        LookupError(command)
        if command == "fail"
        else f"{len(commands)} {item.attempt} {item.last_heartbeat} {item.cancelled}"
        for command, item in by_command.items()
    ]
