"""How each SDK says that it has no code for a name. The protocol has no field for it."""

import re

from dtpg.gateway.stubs import pb
from dtpg.model.filters import Kind

_TYPES = {
    "orchestration": ("OrchestratorNotRegisteredError", "OrchestratorTaskNotFound"),
    "activity": ("ActivityNotRegisteredError", "ActivityTaskNotFound", "TaskActivityNotRegistered"),
    "entity": ("EntityNotRegisteredError", "EntityTaskNotFound"),
}
# Java and Go 0.6 raise general errors, so only their wording tells. It is followed by the name.
_WORDINGS = {
    "orchestration": (
        "No orchestration factory registered for orchestration type",
        "orchestrator named",
    ),
    "activity": ("No activity task named",),
    "entity": ("No entity named",),
}
# Java 1.5 calls the factory that it has not found. The message depends on the JVM.
_NULL_FACTORY = re.compile(
    r"\s*at com\.microsoft\.durabletask\.TaskOrchestrationExecutor\$ContextImplTask\.processEvent\("
)


def is_not_registered(kind: Kind, name: str, failure: pb.TaskFailureDetails) -> bool:
    """Code that passes on such an error about some other name is not meant."""
    if failure.HasField("innerFailure"):
        return False
    if kind == "orchestration" and failure.errorType == "java.lang.NullPointerException":
        return bool(_NULL_FACTORY.match(failure.stackTrace.value))
    message, quoted = failure.errorMessage, f"'{name}'"
    if failure.errorType.rpartition(".")[2] in _TYPES[kind]:
        return quoted.casefold() in message.casefold()
    return message.startswith(tuple(f"{wording} {quoted}" for wording in _WORDINGS[kind]))
