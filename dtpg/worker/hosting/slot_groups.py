"""Which activities share a number of slots on a worker, within `max_activities`."""

from collections.abc import Callable

from dtpg.model.exchange import SlotGroup
from dtpg.worker.hosting.config import Config
from dtpg.worker.hosting.cores import usable_cores
from dtpg.worker.hosting.registry import Hosted

CONNECTIONS = "connections"
PROCESSES = "processes"


def slot_groups(config: Config) -> dict[str, SlotGroup]:
    """Each under a key of its own. An activity needs a slot in every group that has its name."""
    activities = [hosted for hosted in config.registry if hosted.kind == "activity"]

    def shared(slots: int, is_member: Callable[[Hosted], bool]) -> SlotGroup:
        return SlotGroup(sorted({one.name for one in activities if is_member(one)}), slots)

    groups = {
        CONNECTIONS: shared(config.settings.transaction_pool_size, lambda one: one.is_transactional)
    }
    for hosted in activities:
        if hosted.max_concurrency is not None:
            groups[f"name {hosted.name}"] = SlotGroup([hosted.name], hosted.max_concurrency)
    if in_processes := config.process_activities():
        groups[PROCESSES] = shared(_processes(config, in_processes), in_processes.__contains__)
    return {key: group for key, group in groups.items() if group.names}


def _processes(config: Config, activities: list[Hosted]) -> int:
    """No more than could ever be busy at once."""
    most = config.slots["activity"]
    by_name = {hosted.name: hosted.max_concurrency or most for hosted in activities}
    return min(config.settings.max_processes or usable_cores(), most, sum(by_name.values()))


def calls_at_once(config: Config) -> list[int]:
    """For each activity's name that the worker takes, how many calls of it can run at once."""
    groups = slot_groups(config).values()
    return [
        min([config.slots["activity"], *(g.slots for g in groups if hosted.name in g.names)])
        * hosted.calls_a_slot
        for hosted in config.registry
        if hosted.kind == "activity" and hosted.name in config.declared["activity"]
    ]
