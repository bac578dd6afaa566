"""What an SDK's orchestrator asks for, as the event to store and as the scheduler's part."""

from dtpg.gateway import events, wire
from dtpg.gateway.sdk_history import SdkHistory
from dtpg.gateway.stubs import pb
from dtpg.model import history, limits
from dtpg.model.entities import entity_name
from dtpg.model.errors import InvalidArgumentError
from dtpg.model.exchange import Actions, Call, CallContext, SdkOptions, Section, Send, Start, Timer


def entity_id(text: str) -> str:
    """.NET leaves it to the server to put the name in lower case, and allows any key."""
    match limits.checked_name("entity id", text).split("@", 2):
        case ["", name, key]:
            return f"@{entity_name(name)}@{key}"
    raise InvalidArgumentError(f'"{text}" is no entity id. Write it as @name@key.')


class Requests:
    """The actions of one turn."""

    def __init__(self, sdk_history: SdkHistory) -> None:
        self._sdk_history = sdk_history
        self.events: list[history.HistoryEvent] = []
        self.calls: list[Call] = []
        self.actions = Actions()

    def add(self, action: pb.OrchestratorAction) -> None:
        number = action.id
        if number < 0:
            raise InvalidArgumentError(f"An action has the id {number}, and ids begin at 0.")
        match action.WhichOneof("orchestratorActionType"):
            case "scheduleTask":
                self._call(number, action.scheduleTask)
            case "createSubOrchestration":
                self._start(number, action.createSubOrchestration)
            case "createTimer":
                fire_at = wire.stored_time(action.createTimer.fireAt, "The timer's time")
                self.events.append(history.TimerCreatedEvent(number, fire_at))
                self.actions.timers.append(Timer(events.task_of(number), fire_at))
            case "sendEvent":
                self._send(number, action.sendEvent)
            case "sendEntityMessage":
                self._tell_entity(number, action.sendEntityMessage)
            case "terminateOrchestration":
                asked = action.terminateOrchestration
                target = limits.checked_instance_id(asked.instanceId)
                output = wire.stored_payload(asked.reason, "reason")
                self.actions.sends.append(Send(type="terminate", target_id=target, payload=output))
            case other:
                raise InvalidArgumentError(f"The gateway does not take the action {other} here.")

    def _call(self, number: int, asked: pb.ScheduleTaskAction) -> None:
        name = limits.checked_name("activity name", asked.name)
        payload = wire.stored_payload(asked.input, f'input of "{name}"')
        version = limits.checked_version(asked.version.value)
        tags = limits.checked_tags(dict(asked.tags)) if asked.tags else None
        event = events.TaskScheduled(number, name, version, payload, tags=tags)
        # Python gives an activity no version, and yet declares one in its filters.
        route = version if asked.HasField("version") else self._sdk_history.identity.version
        call = Call(events.task_of(number), name, route, payload)
        if (trace := wire.stored_trace(asked.parentTraceContext)) or tags:
            state = limits.storable_text(asked.parentTraceContext.traceState.value) or None
            event.context = CallContext(trace, state) if trace else None
            call.options = SdkOptions(context=CallContext(trace, state, tags or {}))
        self.events.append(event)
        self.calls.append(call)

    def _start(self, number: int, asked: pb.CreateSubOrchestrationAction) -> None:
        sdk_history = self._sdk_history
        name = limits.checked_name("orchestration name", asked.name)
        default_id = f"{sdk_history.identity.instance_id}:{number:04x}"
        start = Start(
            limits.checked_instance_id(asked.instanceId or default_id),
            name,
            # Python forgets the version when it tries a child again.
            limits.checked_version(asked.version.value or sdk_history.failed_children.get(number)),
            wire.stored_payload(asked.input, f'input of "{name}"'),
            events.task_of(number),
            tags=limits.checked_tags(dict(asked.tags)) or None,
            trace=wire.stored_trace(asked.parentTraceContext),
            replaces=number not in sdk_history.rewound,  # else the child is rewound in its turn
        )
        self.actions.starts.append(start)
        self.events.append(
            events.ChildCreated(
                *(number, name, start.instance_id, start.version, start.input),
                tags=start.tags,
                trace=start.trace,
            )
        )

    def _send(self, number: int, asked: pb.SendEventAction) -> None:
        if asked.instance.instanceId.startswith("@"):
            raise InvalidArgumentError(
                "The worker calls entities through events, as for Azure Storage. "
                "In .NET, set it up with UseDurableTaskScheduler."
            )
        target = limits.checked_instance_id(asked.instance.instanceId)
        name = limits.checked_name("event name", asked.name)
        data = wire.stored_payload(asked.data, "event data")
        self.events.append(history.EventSentEvent(number, name, target, data))
        self.actions.sends.append(Send(type="event", target_id=target, name=name, payload=data))

    def _tell_entity(self, number: int, message: pb.SendEntityMessageAction) -> None:
        task = events.task_of(number)
        if message.HasField("entityLockRequested"):
            lock = message.entityLockRequested
            if not (entities := sorted(set(map(entity_id, lock.lockSet)))):
                raise InvalidArgumentError("A critical section needs at least one entity.")
            self.events.append(
                events.LockRequested(number, list(lock.lockSet), lock.criticalSectionId)
            )
            self.actions.section = Section(task, entities)
            self.actions.sends.append(Send(type="lock", entities=entities, task=task))
        elif message.HasField("entityUnlockSent"):
            unlock = message.entityUnlockSent
            target = unlock.targetInstanceId.value
            self.actions.sends.append(Send(type="unlock", target_id=entity_id(target)))
            self.actions.section = Section(task, [])
            self.events.append(events.UnlockSent(number, [target], unlock.criticalSectionId))
        elif message.HasField("entityOperationCalled"):
            self._operate(number, message.entityOperationCalled)
        else:
            self._operate(number, message.entityOperationSignaled)

    def _operate(
        self, number: int, asked: pb.EntityOperationCalledEvent | pb.EntityOperationSignaledEvent
    ) -> None:
        is_call = isinstance(asked, pb.EntityOperationCalledEvent)
        target = asked.targetInstanceId.value
        send = operation(target, asked.operation, asked)
        send.task = events.task_of(number) if is_call else None
        self.actions.sends.append(send)
        self.events.append(
            (events.EntityCalled if is_call else events.EntitySignaled)(
                *(number, asked.operation, target, send.payload),
                request_id=asked.requestId,
                scheduled_time=send.due_at,
            )
        )


def operation(
    target: str,
    name: str,
    asked: pb.EntityOperationCalledEvent
    | pb.EntityOperationSignaledEvent
    | pb.SendSignalAction
    | pb.SignalEntityRequest,
) -> Send:
    return Send(
        type="operation",
        target_id=entity_id(target),
        name=limits.checked_name("operation name", name),
        payload=wire.stored_payload(asked.input, f'input of "{name}"'),
        due_at=wire.optional_time(asked, "scheduledTime"),
    )
