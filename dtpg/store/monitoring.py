"""What health checks and autoscalers ask of a hub."""

import re

from dtpg.model.leases import Declared
from dtpg.store.renaming import renamed
from dtpg.store.session import Session


def worker_health(session: Session, name: str | None, host: str | None) -> tuple[bool, bool]:
    """Return whether such a worker has a live heartbeat, and whether it has to poll."""
    [(live, polling)] = session.rows("select * from dtpg.worker_health($1, $2)", (name, host))
    return bool(live), bool(polling)


def demand_query(declared: Declared, labels: dict[str, str], schema: str, cap: int) -> str:
    """Return the query by which an autoscaler counts the work that waits for such a worker."""
    demand = renamed("dtpg.demand", schema)
    # Not as JSON, whose braces and quotes a template or a shell on the way could take for its own.
    words = ", ".join(_literal(word) for pair in sorted(labels.items()) for word in pair)
    has = f"jsonb_build_object({words})"
    terms = [
        f"{demand}('{kind}', {_literal(name)}, {version}cap => {cap}, labels => {has})"
        for kind, names in declared.items()
        for name, versions in sorted(names.items())
        for version in [f"{_literal(found)}, " for found in versions] or [""]
    ]
    return f"select {' + '.join(terms)}"


def _literal(text: str) -> str:
    """Quote a name so that neither SQL nor a shell or template on the way finds anything in it."""
    escaped = re.sub(r"[^\w .:/@+-]", lambda found: f"\\U{ord(found[0]):08x}", text, flags=re.ASCII)
    return f"'{text}'" if escaped == text else f"E'{escaped}'"
