"""What a worker and `dtpg.exchange` say to each other. A payload travels as a string of JSON."""

from datetime import datetime
from typing import Any, Literal

import msgspec

from dtpg.model.filters import Kind
from dtpg.model.history import ActivityOptions
from dtpg.model.labels import Requirement
from dtpg.model.limits import storable_text
from dtpg.model.retry import Retry

MessageType = Literal[
    "completed",
    "failed",
    "timed_out",
    "dropped",
    "timer",
    "event",
    "cancel",
    "operation",
    "waiting_signal",
]


class _Sent(msgspec.Struct, omit_defaults=True, gc=False):
    """The scheduler runs only the steps whose part of the batch is present."""


class Report(_Sent):
    """Names a claim, by its fencing token, and what came of it."""

    key: int
    execution: int
    task: int
    token: int
    payload: str | None = None
    retryable: bool = False
    is_cancelled: bool = False
    """The failure is only that the activity stopped when it was asked to."""


def unread_for(reason: str | None = None, require: Requirement | None = None) -> str:
    """The payload of a release, if the worker could not read or store one of the item's.

    It gives the labels that the worker would need, or else a fault that may pass.
    """
    given = {"require": require} if require else {"reason": storable_text(reason or "")}
    return msgspec.json.encode(given).decode()


class CallContext(_Sent):
    """What an SDK's orchestrator hands to an activity beside its input."""

    trace: str | None = None
    trace_state: str | None = None
    tags: dict[str, str] = {}


class SdkOptions(ActivityOptions):
    """An activity's options, as an SDK's orchestrator gives them."""

    context: CallContext | None = None


class Call(_Sent):
    """An activity that a turn schedules."""

    task: int
    name: str
    version: str
    input: str | None = None
    priority: int | None = None
    options: ActivityOptions | None = None
    eager: bool = False
    """The worker has a free slot, and asks for the activity already claimed."""


class Timer(_Sent):
    """A timer that a turn sets."""

    task: int
    due_at: datetime


class Start(_Sent):
    """An orchestration that a turn starts. It is a child if a `task` awaits it."""

    instance_id: str
    name: str
    version: str
    input: str | None = None
    task: int | None = None
    priority: int | None = None
    tags: dict[str, str] | None = None
    retry: Retry | None = None
    trace: str | None = None
    start_at: datetime | None = None
    require: Requirement | None = None
    tenant: str | None = None
    replaces: bool = False
    """An ended instance gives up the id, as Microsoft's SDKs expect."""


class Send(_Sent, kw_only=True):
    """A message to an id, to a key, or to the first of a section's entities."""

    type: Literal["event", "operation", "lock", "unlock", "completed", "failed", "terminate"]
    target_id: str | None = None
    target_key: int | None = None
    entities: list[str] | None = None
    execution: int | None = None
    task: int | None = None
    name: str | None = None
    payload: str | None = None
    due_at: datetime | None = None


class Section(_Sent):
    """The critical section that the instance is in after the turn. No entities: none."""

    task: int
    entities: list[str]


class UnreadEvent(_Sent):
    """An event that an execution received and never read."""

    id: int
    name: str
    payload: str | None = None


class Unread(_Sent):
    """What a continue-as-new leaves of the events: see sql/functions/events.sql."""

    events: list[UnreadEvent] = []
    """Those that had left the inbox."""
    taken: list[int] = []
    """Those that the code has read ahead of the turn's `read_to`."""
    names: list[str] = []
    """Those that the execution asked for, as the next one probably will."""
    is_dropped: bool = False


class Continuation(_Sent):
    """How the next execution begins after a continue-as-new."""

    input: str | None = None
    version: str | None = None
    events: str | None = None
    """A turn with which the new history begins."""
    unread: Unread | None = None


class Looked(_Sent):
    """Which events a turn's code looked for, by their casefolded names."""

    before: dict[str, int]
    """For each name, the id of the latest event that it found, or a huge one if it found none.

    A saved event of that name with a lower id should have come first."""
    seen_to: int
    """The id of the last message that the turn could have read."""
    more: int
    """How many events of a name to bring, if that was wrong."""
    polled: list[str] = []
    """Those for which it asked without waiting, and found none."""


class FailedSignal(_Sent):
    """A signal whose operation failed, or that the entity's class does not have."""

    name: str
    failure: str
    payload: str | None = None
    sender_key: int | None = None
    tenant: str | None = None
    awaits_operation: bool = False


class Actions(_Sent):
    """All that a turn asks for besides activities."""

    timers: list[Timer] = []
    starts: list[Start] = []
    sends: list[Send] = []
    cancels: list[int] = []
    section: Section | None = None
    continuation: Continuation | None = None
    failed_signals: list[FailedSignal] = []
    resumed_signals: list[int] = []
    """The ids of the waiting signals that the turn has run."""


class RewindInfo(_Sent):
    """What the scheduler needs to know in order to retry or rewind a failed instance."""

    retryable: bool
    tasks: list[int]
    obstacle: Literal["work", "section", "cancelled", "history", "pin"] | None = None


class Turn(_Sent):
    """One run of an orchestrator or an entity, which commits as a whole."""

    key: int = 0
    token: int = 0
    read_to: int = 0
    events: str | None = None
    number: int | None = None
    """The turns before it, so that it counts once although a sticky turn's token stays valid."""
    sticky: bool = False
    """The worker holds on to the instance, to fold its activities' results into the next turn."""
    status: Literal["completed", "failed"] | None = None
    output: str | None = None
    failure: str | None = None
    rewind: RewindInfo | None = None
    custom_status: str | None = None
    """None if unchanged, and JSON's null to clear it."""
    awaited_events: dict[str, datetime] | None = None
    unread_events: dict[str, int] | None = None
    looked: Looked | None = None
    folded: list[Report] = []
    """The claims of the activities whose results went straight into it."""
    calls: list[Call] = []
    actions: Actions | None = None
    recorded: Any = None
    """For a worker that seals it: the list that `events` was written from. It is not sent."""

    def is_plain(self) -> bool:
        """Whether it only calls activities or takes in results, and stays with its worker."""
        return self.sticky and not (
            self.status
            or self.actions
            or self.looked
            or self.awaited_events
            or self.unread_events
            or self.custom_status
        )


class Cursor(msgspec.Struct, array_like=True, gc=False):
    """Where ready work begins in one of the scheduler's queues. A worker only hands it back."""

    queue: int
    position: int
    kind: Kind
    name: str
    is_new: bool
    """The queue has instances that have had no turn."""
    is_suspect: bool
    """Its items may be what kills their workers."""


class SlotGroup(_Sent):
    """Activities' names that share a number of slots."""

    names: list[str]
    slots: int


class BatchRoom(_Sent):
    """How the items of a batch activity fill slots."""

    size: int
    """How many one slot takes."""
    spare: int
    """How many more fit in the slots that the name holds already."""
    most: int
    """The most to claim, whatever fits."""


class Slots(_Sent):
    """How much a call may claim."""

    orchestration: int = 0
    activity: int = 0
    entity: int = 0
    starts: int | None = None
    """The most new instances among the orchestrations."""
    bytes: int | None = None
    """The most payload to claim of each kind. The last item may go past it."""
    largest: dict[Kind, int] = {}
    """For a kind whose budget is used up, the most bytes that an item may bring."""
    groups: list[SlotGroup] = []
    """An activity also takes a slot in each of these that has its name."""
    batches: dict[str, BatchRoom] = {}
    """By name, the activities that put many items in a slot."""

    # A worker spends slots on eager activities before its call, and the scheduler spends the rest
    # within it. So both must count, and these two mirror functions of sql/functions/claim.sql.

    def items_that_fit(self, name: str, share: int) -> int:
        """How many activities of a name fit with so many slots, like `dtpg.items_that_fit`."""
        for group in self.groups:
            if group.slots < share and name in group.names:
                share = group.slots
        if (batch := self.batches.get(name)) is None:
            return share
        return min(max(share, 0) * batch.size + batch.spare, batch.most)

    def use(self, name: str) -> None:
        """Take what one activity of a name needs, like `dtpg.use_slots`."""
        if (batch := self.batches.get(name)) is not None:
            batch.most, batch.spare = batch.most - 1, batch.spare - 1
            if batch.spare >= 0:
                return
            batch.spare += batch.size
        self.activity -= 1
        for group in self.groups:
            if name in group.names:
                group.slots -= 1


class Refusal(_Sent):
    """What the database keeps refusing: the outcome of a claim, or the first item of a queue."""

    reason: str
    claim: Report | None = None
    queue: Cursor | None = None
    pause: float = 0.0
    """For how many seconds the queue's item is set aside."""


JobName = Literal["deadlines", "timers", "retention", "schedules", "sends"]


class Job(_Sent):
    """One part of the maintenance."""

    name: JobName
    refusals: int
    """How often it was refused of late. Each time makes the scheduler take on less."""


class Batch(_Sent):
    """All that one call reports and asks for."""

    turns: list[Turn] = []
    results: list[Report] = []
    failures: list[Report] = []
    heartbeats: list[Report] = []
    stalls: list[Report] = []
    refusals: list[Refusal] = []
    releases: list[Report] = []
    looked: list[dict[str, object]] = []
    """Filled in from the turns, which are sent apart."""
    mail: list[int] = []
    """Held instances whose mail was announced."""
    wanted: list[Cursor] = []
    slots: Slots | None = None
    maintain: bool = False
    job: Job | None = None
    """The only part of the maintenance to do."""
    impatient: bool = False
    quiet: bool = False
    """Send no notifications."""
    notify_first: bool = False
    """Notify before the commit is flushed. See sql/functions/notifying.sql."""


class _Received(msgspec.Struct, array_like=True, gc=False):
    """A later schema may add fields at the end."""


class Message(_Received):
    """One piece of an instance's mail."""

    key: int
    id: int
    """0 for a result that is folded into the turn, and was never in the inbox."""
    type: MessageType
    execution: int | None
    task: int | None
    name: str | None
    payload: str | None
    sender_key: int | None
    worker_id: int | None
    worker: str | None
    attempt: int | None = None
    started_at: datetime | None = None
    tenant: str | None = None
    """Of an operation's sender."""


class Invocation(_Received):
    """A claimed activity, as plain data that may be sent to another process."""

    key: int
    execution: int
    task: int
    instance_id: str
    request_id: str
    trace: str | None
    input: str | None
    """Cleared once it is no longer needed, since it may be large."""
    attempt: int = 1
    last_heartbeat: str | None = None
    was_cancelled: bool = False
    context: CallContext | None = None
    tenant: str | None = None


class ClaimedTurn(_Received):
    """An orchestration or an entity whose next turn the worker has claimed."""

    key: int
    execution: int
    turns: int
    rewinds: int
    instance_id: str
    request_id: str
    trace: str | None
    parent_id: str | None
    payload: str | None
    """An entity's state, or the input of an orchestration that has no history yet."""
    tenant: str | None = None
    is_suspect: bool = False
    """From its queue's cursor."""


class Claims(_Received):
    """What came of one queue."""

    cursor: Cursor
    version: str
    resume_at: int | None
    """None if the queue has no more."""
    items: msgspec.Raw
    deaths: int = 0
    """The most workers that have died holding one of the items."""


class Reply(_Received, dict=True, gc=True):
    """The scheduler's answer to a batch."""

    token: int
    """The fencing token of every claim in this reply."""
    now: datetime
    rejected: list[tuple[int, int]] | None = None
    """The key and token of each turn that did not count."""
    refused: list[tuple[int, int]] | None = None
    """The key and task of each call that may not be eager."""
    claims: list[Claims] | None = None
    mail: list[Message] | None = None
    progressed: bool | None = None
    due_in: float | None = None
    limited_for: float | None = None
    """Seconds until a rate limit that held a claim back allows more."""

    has_envelopes = False
    """Some payload in it may be sealed. It is no field, since the scheduler does not send it."""


decode_activities = msgspec.json.Decoder(list[Invocation]).decode
decode_claimed_turns = msgspec.json.Decoder(list[ClaimedTurn]).decode


def execution_id(request_id: str, key: int, execution: int) -> str:
    """Names one execution of one instance, uniquely also among databases."""
    # A derived request id belongs to one instance, and unlike the key it survives a restore.
    is_derived = request_id[14:15] == "8"
    return f"{request_id}.{execution}" if is_derived else f"{request_id}.{key}.{execution}"
