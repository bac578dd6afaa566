"""Runs orchestrator and entity code: events in, actions out. No I/O and no clock.

`journal` numbers and checks what the code asks for, and the tasks build on it. `execution` runs the
code that awaits them, `context` is what that code is given, and `turns` drives one live turn.
"""
