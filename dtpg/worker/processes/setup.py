"""Gathers what a child needs to run the worker's activities as the worker would."""

import dataclasses
import sys

from dtpg.model.at_rest import AtRest
from dtpg.model.errors import PayloadUnavailableError
from dtpg.model.registrations import Target
from dtpg.settings import Settings
from dtpg.worker.hosting import importing
from dtpg.worker.hosting.config import Config
from dtpg.worker.hosting.registry import Hosted
from dtpg.worker.processes import logs, protocol
from dtpg.worker.processes.django_setup import django_setup


def child_setup(config: Config) -> protocol.Setup | None:
    """Call it in the thread that starts the worker.

    That thread may be importing the code's module, and pickle in any other would wait for it.
    """
    if not (activities := config.process_activities()):
        return None
    for hosted in activities:  # each alone first, so that a refusal names the one at fault
        importing.pack([hosted.code, hosted.input_type], f'The activity "{hosted.name}"')
        importing.pack(config.lifespan_of(hosted), hosted.lifespan_label)
    names = [field.name for field in dataclasses.fields(Hosted) if field.name != "code_named"]
    fields = [
        {name: getattr(hosted, name) for name in names} | {"lifespan": config.lifespan_of(hosted)}
        for hosted in activities
    ]
    orchestrators = [
        (hosted.code.__module__, name, Target(hosted.name, hosted.version))
        for hosted in config.registry
        if hosted.kind == "orchestration" and (name := _name_in_module(hosted.code))
    ]
    return protocol.Setup(
        importing.pack(fields, "An activity with process=True"),
        orchestrators,
        config.settings.hub_schema,
        _for_child(config.settings),
        list(map(str, sys.path)),
        sys.argv,
        logs.levels(),
        django_setup(),
    )


class _WorkersCodec:
    """Stands in for a codec, which may not be picklable, so that no client writes without it."""

    def encode(self, data: bytes) -> bytes:
        raise PayloadUnavailableError(
            "The worker's codec is not in its child processes. Give this client codec=, or set "
            "DTPG_CODEC."
        )

    decode = encode


def _for_child(settings: Settings) -> AtRest:
    """The worker seals a child's payloads. Only clients that its code makes need the secrets."""
    if settings.at_rest.codec is None:
        return settings.at_rest
    return dataclasses.replace(settings.at_rest, codec=None if settings.codec else _WorkersCodec())


def _name_in_module(code: object) -> str | None:
    module, name = sys.modules.get(getattr(code, "__module__", "")), getattr(code, "__name__", "")
    return name if getattr(module, name, None) is code else None
