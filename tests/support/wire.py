"""Bytes by which the proxy can tell what an exchange carries."""

import struct


def _record(fields, first_size):
    return struct.pack("!iii", fields, 2**31 - 1, first_size)


STEPS = _record(5, 1) + b"\x01"
TURN = _record(15, 8)
CALL = _record(7, 4)
EAGER_CALL = CALL + struct.pack("!iii?", 1, 2**31 - 1, 1, True)
REPORT = _record(5, 8)
ENDING = struct.pack("!i", 9) + b"completed"
