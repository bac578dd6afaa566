"""What the two clients share."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, get_args

from dtpg.client.sealing import ClientSealing
from dtpg.client.steps import AwaitNews, Query, Retries
from dtpg.model.at_rest import AtRest
from dtpg.model.errors import DtpgError
from dtpg.settings import Settings, check_default_is_meant, chosen_schema, load_settings
from dtpg.store.deadlines import time_for
from dtpg.store.watcher import Watch, Watcher

Method = TypeVar("Method", bound=Callable[..., Any])


def as_method(method: Method, operation: Callable[..., Any]) -> Method:
    """Give a method its operation's name, docstring and signature, for `help` and for mocks."""
    functools.update_wrapper(method, operation)
    signature = inspect.signature(operation)
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(method)["__signature__"] = signature.replace(
        parameters=[own, *signature.parameters.values()],
        return_annotation=get_args(signature.return_annotation)[-1],
    )
    return method


class BaseClient:
    """Holds a client's settings, and its listeners."""

    _is_blocking: bool
    _shows_outages = False

    def __init__(self, database_url: str | None, schema: str | None, at_rest: AtRest) -> None:
        self._settings = load_settings(database_url, schema=schema, at_rest=at_rest)
        self._sealing = ClientSealing(self._settings, shows_outages=self._shows_outages)
        self.schema = self._settings.hub_schema
        """The schema of its hub."""
        self._has_chosen_hub = chosen_schema(schema) is not None
        conninfo = self._settings.listen_conninfo or self._settings.conninfo
        self._watchers = {
            name: Watcher(
                conninfo,
                self.schema,
                name,
                self._settings.call_timeout,
                is_blocking=self._is_blocking,
            )
            for name in ("dtpg_started", "dtpg_ended")
        }
        self._is_closed = False

    def _keep_payloads(self, settings: Settings) -> None:
        """Take these keys, codec and store. `task_hub` gives its client those of its workers."""
        former, self._sealing = self._sealing, ClientSealing(settings)
        former.sealer.close()

    def _check_hub(self) -> None:
        """At each call, since a client that is made at import may be older than the worker."""
        if not self._has_chosen_hub:
            check_default_is_meant()

    def _check_open(self) -> None:
        if self._is_closed:
            raise DtpgError("The client is closed.")

    def _retries(self, query: Query) -> Retries:
        size = sum(len(found) for found in query.parameters if isinstance(found, str))
        return Retries(time_for(size, self._settings.call_timeout), query.patience)

    def _subscribe(self, channel: str, wake: Callable[[], object]) -> tuple[Watcher, Watch]:
        self._check_open()
        watcher, watch = self._watchers[channel], Watch(wake)
        watcher.add(watch)
        return watcher, watch

    def _seconds_until_poll(self, step: AwaitNews) -> float:
        interval = step.watch.poll_interval(self._settings.poll_interval)
        return min(max(interval, step.at_least), step.at_most)

    def _stop_watching(self) -> None:
        self._is_closed = True
        self._sealing.sealer.close()
        for watcher in self._watchers.values():
            watcher.close()
