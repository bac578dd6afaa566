"""All that a worker and its child process say to each other."""

import pickle
import threading
from multiprocessing.connection import Connection
from typing import Any

from msgspec import Struct

from dtpg.model.at_rest import AtRest
from dtpg.model.exchange import Invocation
from dtpg.model.registrations import Target
from dtpg.store import forks
from dtpg.worker.activities.attempts import Outcome
from dtpg.worker.hosting.importing import Packed
from dtpg.worker.processes.django_setup import DjangoSetup
from dtpg.worker.processes.logs import Levels


class Setup(Struct):
    """The worker's first message."""

    activities: Packed
    """The fields of each `Hosted`."""
    orchestrators: list[tuple[str, str, Target]]
    """The module, the name there, and the registration of each."""
    schema: str
    at_rest: AtRest
    path: list[str]
    argv: list[str]
    levels: Levels
    django: DjangoSetup | None


class Run(Struct):
    """Run an attempt. The child has no other."""

    activity: int
    """Its place in the setup."""
    version: str
    invocation: Invocation
    is_cancelled: bool
    traceparent: str | None
    """That of the attempt's span, if the worker traces."""
    levels: Levels | None
    """If they have changed."""
    items: list[tuple[Invocation, bool]] = []
    """Those of a batch, each with whether it is cancelled."""


class Cancel(Struct):
    """Tell the running attempt to stop."""

    item: int | None = None
    """Only the item at this place in its batch."""


class HandBackAnswer(Struct):
    """The answer to `MayHandBack`."""

    is_allowed: bool


class Leave(Struct):
    """Leave the lifespans, and exit."""


class Ready(Struct):
    """The child has imported the code and entered the lifespans."""


class Left(Struct):
    """The child has left the lifespans."""


class CannotStart(Struct):
    """An import or a lifespan has raised."""

    summary: str
    traceback: str


class Progress(Struct):
    """The running attempt's last heartbeat."""

    details: str | None
    item: int | None = None


class ItemEnded(Struct):
    """The item at this place in the running batch has its outcome."""

    item: int
    outcome: Outcome


class MayHandBack(Struct):
    """The code has raised. Is the worker stopping?"""


class Logged(Struct):
    """The attributes of a log record."""

    record: dict[str, Any]


class SpanEnded(Struct):
    """The parts of a span that the code has made."""

    span: dict[str, Any]


ToChild = Setup | Run | Cancel | HandBackAnswer | Leave
ToWorker = (
    Ready | Left | CannotStart | Progress | ItemEnded | MayHandBack | Logged | SpanEnded | Outcome
)


class Channel:
    """One end of the socket between the two. Any thread may send, and one receives."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.RLock()  # a finalizer may log in the middle of a send
        # A fork that kept the socket open would hide this process's death from the other.
        forks.reset_in_children(self, Channel._disown)

    def send(self, message: ToChild | ToWorker) -> bool:
        """Returns False if the other process has gone."""
        pickled = pickle.dumps(message)
        try:
            with self._sending:
                self._connection.send_bytes(pickled)
        except OSError:
            return False
        return True

    def receive(self) -> Any:
        """Raises EOFError or OSError once the other process has gone."""
        return self._connection.recv()

    def close(self) -> None:
        with self._sending:
            self._connection.close()

    def _disown(self) -> None:
        self._sending = threading.RLock()
        self.close()
