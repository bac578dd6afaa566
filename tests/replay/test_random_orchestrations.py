from random import Random

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.replay.simulation import Simulation, programs

_WAIT, _STEP = ("event", "x", None), ("await", ("activity",))
# Polls, zero timers, bugs and continuations, which the general programs seldom bring together.
event_programs = st.lists(
    st.sampled_from(
        [
            *(("peek", place) for place in range(4)),
            *((verb, wait) for verb in ("start", "await") for wait in (_WAIT, ("event", "y", 0))),
            ("await", ("any", [_WAIT, ("timer", 0)])),
            ("compensate", [_STEP], [_STEP]),
            *(_STEP, _STEP, ("bug",), ("send",), ("continue",)),
        ]
    ),
    min_size=4,
    max_size=14,
)


@settings(
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(programs | event_programs, st.integers(0, 2**32))
def test_eviction_changes_no_turn_and_every_history_replays(steps, first_seed):
    for seed in range(first_seed, first_seed + 12):
        undisturbed = Simulation(steps, seed).run()
        assert Simulation(steps, seed, evictions=Random(seed)).run() == undisturbed
