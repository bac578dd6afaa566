"""No payload can pass between a worker and the scheduler without `payload_fields` finding it."""

from datetime import UTC, datetime

import msgspec
import pytest
from msgspec import inspect

from dtpg.model import exchange
from dtpg.model.payload_fields import estimate_size, payload_fields

# Text that holds no user's data, and so stays readable. Any other text field must be found.
NOT_PAYLOADS = {
    *("name", "version", "worker", "reason", "trace", "trace_state"),
    *("instance_id", "request_id", "parent_id", "target_id"),
    *("entities", "names", "polled", "transactional", "tags", "require", "tenant"),
}
STRUCTS = [
    found
    for name, found in vars(exchange).items()
    if isinstance(found, type) and issubclass(found, msgspec.Struct) and name[0] != "_"
]


def filled(shape, name, texts):
    """Make a value with every field set. Each text is unique, and is noted with its field."""
    match shape:
        case inspect.StrType():
            texts[text := f"text {len(texts)}"] = name
            return text
        case inspect.StructType(cls=cls, fields=fields):
            return cls(**{field.name: filled(field.type, field.name, texts) for field in fields})
        case inspect.UnionType(types=types):
            [given] = [one for one in types if not isinstance(one, inspect.NoneType)]
            return filled(given, name, texts)
        case inspect.ListType(item_type=item):
            return [filled(item, name, texts) for _ in range(2)]
        case inspect.DictType(value_type=value):
            return {"key": filled(value, name, texts)}
        case inspect.TupleType(item_types=items):
            return tuple(filled(item, name, texts) for item in items)
    return datetime.now(UTC) if isinstance(shape, inspect.DateTimeType) else 0


@pytest.mark.parametrize("struct", STRUCTS, ids=lambda struct: struct.__name__)
def test_every_text_is_found_as_a_payload_or_known_to_be_none(struct):
    texts = {}
    part = filled(inspect.type_info(struct), None, texts)
    found = [getattr(holder, name) for holder, name in payload_fields(part)]
    expected = [text for text, name in texts.items() if name not in NOT_PAYLOADS]
    assert {text: texts[text] for text in found} == {text: texts[text] for text in expected}
    assert len(found) == len(expected)


def test_the_events_that_a_continuation_saves_count_towards_its_size():
    unread = exchange.Unread([exchange.UnreadEvent(1, "go", "x" * 100_000)])
    actions = exchange.Actions(continuation=exchange.Continuation(unread=unread))
    assert 100_000 < estimate_size(exchange.Turn(actions=actions)) < 101_000
