import json

from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

import dtpg
from dtpg.model import payloads
from tests.model.values import generated, typed_form


@settings(
    max_examples=200,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(generated(), st.data())
def test_a_value_of_any_type_arrives_whole_or_is_refused_only_if_json_cannot_tell(kind, data):
    decode = payloads.decoder(kind.annotation)
    for value in data.draw(st.lists(kind.values, min_size=3, max_size=3)):
        try:
            payload = payloads.encode_input(value, "input", kind.annotation)
        except dtpg.PayloadError:
            if kind.is_clear:
                raise
            continue
        note(payload)
        json.loads(payload)
        assert typed_form(decode(payload, "input")) == typed_form(value)
