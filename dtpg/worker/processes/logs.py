"""Passes a child's log records to the worker's handlers."""

import logging
from collections.abc import Callable
from typing import Any

import msgspec

Levels = dict[str, int]


def levels() -> Levels:
    """In the worker: those that are set, so that a child sends only what is wanted."""
    return {logger.name: logger.level for logger in _loggers() if logger.level}


def set_levels(wanted: Levels) -> None:
    for name in {logger.name for logger in _loggers()} | set(wanted):
        logging.getLogger(name).setLevel(wanted.get(name, logging.NOTSET))


def _loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(found for found in named if isinstance(found, logging.Logger))]


class Forwarder(logging.Handler):
    """Sends a child's records to the worker, as plain data."""

    def __init__(self, send: Callable[[dict[str, Any]], bool]) -> None:
        super().__init__()
        self._send = send

    def replace_handlers(self) -> None:
        """The worker has those that an import adds too, and each record would be written twice."""
        for logger in _loggers():
            logger.handlers, logger.propagate = [], True
        logging.root.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # which sets `message` and `exc_text`
            parts = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
            del parts["message"]
            is_sent = self._send({name: _plain(value) for name, value in parts.items()})
        except Exception:
            self.handleError(record)
            return
        if not is_sent and logging.lastResort is not None:  # a fork has no line to the worker
            logging.lastResort.handle(record)


def _plain(value: object) -> object:
    """The worker may be unable to rebuild an object that was given in `extra`."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    try:
        return msgspec.to_builtins(value, enc_hook=str)
    except Exception:
        return repr(value)


def handle(parts: dict[str, Any]) -> None:
    """In the worker."""
    record = logging.makeLogRecord(parts)
    if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
        logger.handle(record)
