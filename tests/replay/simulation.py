"""Random orchestrations, and a stand-in for the scheduler that takes their turns in any order."""

from datetime import UTC, datetime, timedelta
from random import Random

from hypothesis import strategies as st

import dtpg
from dtpg.model import history
from dtpg.model.exchange import Message
from dtpg.model.failures import encode_failure
from dtpg.replay.execution import Execution, Identity
from dtpg.replay.turns import take_turn

ENTITIES = [dtpg.EntityInstanceId("account", key) for key in "ab"]
FAILURE = encode_failure(ValueError("boom"))


def _of(kind, *parts):
    return st.tuples(st.just(kind), *parts)


_numbers = st.integers(0, 5)
_tasks = st.recursive(
    st.one_of(
        _of("activity"),
        _of("activity"),
        _of("child"),
        _of("entity"),
        _of("timer", _numbers),
        _of("event", st.sampled_from("xXy"), st.none() | _numbers),
        _of("map", _numbers, st.integers(1, 3)),
        _of("earlier", _numbers),
    ),
    lambda inner: (
        _of("all", st.lists(inner, max_size=4))
        | _of("any", st.lists(inner, min_size=1, max_size=3))
    ),
    max_leaves=6,
)
_steps = st.recursive(
    st.one_of(
        _of("await", _tasks),
        _of("await", _tasks),
        _of("start", _tasks),
        _of("cancel", _numbers),
        _of("peek", _numbers),
        _of("lock", st.integers(1, 2)),
        st.sampled_from([("send",), ("observe",), ("bug",), ("continue",)]),
    ),
    lambda inner: st.tuples(
        st.sampled_from(["catch", "compensate", "patched", "shield"]),
        st.lists(inner, min_size=1, max_size=3),
        st.lists(inner, max_size=2),
    ),
    max_leaves=6,
)
programs = st.lists(_steps, min_size=3, max_size=10)


class Interpreter:
    """An orchestrator whose output is all that it saw, and whose every call depends on that."""

    def __init__(self, ctx, generation, is_fixed):
        self.ctx, self.generation, self.is_fixed = ctx, generation, is_fixed
        self.seen, self.tasks = [], []

    async def run(self, steps):
        try:
            await self.block(steps)
        except dtpg.TaskFailedError:
            for task in self.tasks[::2]:  # a rewind has to undo this
                task.cancel()
            raise
        for task in self.tasks:  # so that a task which can never end shows as a hang
            await dtpg.when_any([task])
        return self.seen

    async def block(self, steps):
        for step in steps:
            await self.step(*step)

    async def step(self, kind, *parts):
        ctx, seen = self.ctx, self.seen
        match kind, *parts:
            case "await", spec:
                seen.append(self.plain(await self.task(*spec)))
            case "start", spec:
                self.task(*spec)
            case "cancel", place if self.tasks:
                self.earlier(place).cancel()
            case "peek", place if self.tasks:
                seen.append(self.earlier(place).is_complete)
            case "lock", count:
                with await ctx.lock_entities(ENTITIES[:count]):
                    seen.append(await ctx.call_entity(ENTITIES[0], "get"))
            case ("send",):
                ctx.send_event("other", "note", data=len(seen))
                ctx.signal_entity(ENTITIES[1], "add", len(seen))
            case ("observe",):
                seen.append([ctx.current_utc_datetime, ctx.new_uuid()])
                ctx.set_custom_status(len(seen))
            case ("bug",) if not self.is_fixed:
                raise ZeroDivisionError
            case ("continue",) if self.generation < 2:
                ctx.continue_as_new(self.generation + 1)
            case "shield", body, _:
                with ctx.shielded():
                    await self.block(body)
            case "patched", new, old:
                await self.block(new if ctx.patched(f"patch {len(new)}") else old)
            case "catch" | "compensate", body, handler:
                try:
                    await self.block(body)
                except dtpg.DtpgError as error:
                    seen.append(repr(error))
                    self.is_fixed, was_fixed = True, self.is_fixed
                    await self.block(handler)
                    self.is_fixed = was_fixed
                    if kind == "compensate":
                        raise

    def task(self, kind, *parts):
        ctx, mark = self.ctx, len(self.seen)
        match kind, *parts:
            case "earlier", place if self.tasks:
                return self.earlier(place)
            case ("child",):
                task = ctx.call_sub_orchestrator(f"child {mark}", input=self.all_seen())
            case ("entity",):
                task = ctx.call_entity(ENTITIES[0], f"add {mark}", self.all_seen(), return_type=int)
            case "timer", seconds:
                task = ctx.create_timer(timedelta(seconds=seconds))
            case "event", name, seconds:
                timeout = None if seconds is None else timedelta(seconds=seconds)
                task = ctx.wait_for_external_event(name, data_type=int, timeout=timeout)
            case "map", count, window:
                task = ctx.map("each", range(count), max_concurrency=window, return_type=int)
            case "all" | "any", specs:
                combine = dtpg.when_all if kind == "all" else dtpg.when_any
                task = combine([self.task(*spec) for spec in specs])
            case _:
                task = ctx.call_activity(f"activity {mark}", input=self.all_seen(), return_type=int)
        self.tasks.append(task)
        return task

    def all_seen(self):
        return [self.seen, self.ctx.current_utc_datetime, self.ctx.new_uuid()]

    def earlier(self, place):
        return self.tasks[place % len(self.tasks)]

    def plain(self, value):
        if isinstance(value, dtpg.Task):
            return {"winner": self.tasks.index(value), "gave": self.plain(value.result)}
        return [self.plain(part) for part in value] if isinstance(value, list) else value


class Simulation:
    """What happens depends on `seed` alone. `evictions` only decides which copy takes a turn."""

    def __init__(self, steps, seed, evictions=None):
        self.steps, self.chance, self.evictions = steps, Random(seed), evictions
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.generation = self.rewinds = self.posted = 0
        self.turns, self.inbox, self.log = [], [], []
        self.open, self.finished = {}, set()
        self.copies = {}

    def run(self):
        for _ in range(2000):
            turn = self.take_turn()
            self.log.append(turn)
            self.apply(turn)
            if turn.actions and turn.actions.continuation:
                self.start_over(turn.actions.continuation)
                continue
            if turn.status is not None:
                self.check_replay(turn)
                if turn.status == "completed" or not self.rewind(turn.rewind):
                    self.forget()
                    return self.log
            else:
                assert self.open or self.inbox or turn.awaited_events, "it would wait for ever"
            for _ in range(self.chance.choice([0, 1, 1, 1, 2, 6])):
                self.deliver()
        raise AssertionError("it did not end")

    def new_execution(self):
        is_fixed = self.rewinds > 0

        def program(execution):
            ctx = dtpg.OrchestrationContext(execution)
            return Interpreter(ctx, self.generation, is_fixed).run(self.steps)

        return Execution(program, Identity("i", str(self.generation), "random", "", None), None)

    def take_turn(self):
        worker = 0 if self.evictions is None else self.evictions.randrange(3)
        if self.evictions is not None and self.evictions.random() < 0.3 and worker in self.copies:
            self.copies.pop(worker)[0].close()
        execution, known = self.copies.get(worker) or (self.new_execution(), 0)
        unreplayed = history.decode_turns(self.turns[known:])
        # Each worker has its own reading of the clock, so a later turn may bring an earlier time.
        self.now += timedelta(milliseconds=self.chance.randrange(-1000, 1500))
        batch = self.inbox[: self.chance.choice([1, 2, 100])]
        started = history.OrchestratorStartedEvent(timestamp=self.now)
        turn = take_turn(execution, started, batch, 0, unreplayed)
        if turn.events is not None:
            self.turns.append(turn.events)
        self.copies[worker] = execution, len(self.turns)
        return turn

    def apply(self, turn):
        self.inbox = [message for message in self.inbox if message.id > turn.read_to]
        asked = [(call.task, "work") for call in turn.calls]
        if actions := turn.actions:
            asked += [(start.task, "work") for start in actions.starts]
            asked += [(timer.task, "timer") for timer in actions.timers]
            asked += [(send.task, send.type) for send in actions.sends if send.task]
        for task, kind in asked:
            assert task not in self.open, "a task was scheduled twice"
            assert task not in self.finished, "work that had succeeded was repeated"
            self.open[task] = kind
        for task in actions.cancels if actions else ():
            if self.open.get(task) == "timer":
                del self.open[task]
            elif task in self.open and self.chance.random() < 0.7:
                del self.open[task]
                self.post("dropped", task, payload=FAILURE)

    def deliver(self):
        chance = self.chance
        result = '"no number"' if chance.random() < 0.06 else str(chance.randrange(1000))
        if chance.random() < 0.01:
            self.post("cancel", payload="no longer needed")
        elif not self.open or chance.random() < 0.2:
            self.post("event", name=chance.choice("xyY"), payload=result)
        elif (kind := self.open.pop(task := chance.choice(sorted(self.open)))) == "timer":
            self.post("timer", task)
        elif kind != "lock" and chance.random() < 0.25:
            self.post(chance.choice(["failed", "timed_out"]), task, payload=FAILURE)
        else:
            self.finished.add(task)
            self.post("completed", task, payload=result)

    def post(self, kind, task=None, name=None, payload=None):
        message_id = self.posted = self.posted + 1
        self.inbox.append(Message(1, message_id, kind, None, task, name, payload, None, None, None))

    def start_over(self, continuation):
        self.generation += 1
        self.turns = [continuation.events] if continuation.events else []
        unread = continuation.unread
        self.inbox = [
            *(
                Message(1, e.id, "event", None, None, e.name, e.payload, None, None, None)
                for e in unread.events
            ),
            *(found for found in self.inbox if found.task is None and found.id not in unread.taken),
        ]
        self.inbox.sort(key=lambda message: message.id)
        self.open, self.finished = {}, set()
        self.forget()

    def rewind(self, info):
        if self.rewinds == 6 or info.obstacle not in (None, "work"):
            return False
        self.rewinds += 1
        self.turns.append(history.encode_turn([history.ExecutionRewoundEvent(timestamp=self.now)]))
        self.forget()
        return True

    def check_replay(self, last_turn):
        execution = self.new_execution()
        execution.replay(history.decode_turns(self.turns))
        if last_turn.status == "completed":
            assert execution.ending.output == last_turn.output
        else:
            assert encode_failure(execution.ending.error) == last_turn.failure
        execution.close()

    def forget(self):
        while self.copies:
            self.copies.popitem()[1][0].close()
