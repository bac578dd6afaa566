"""Every call of the protocol, for one task hub."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf import message_factory

from dtpg.client.admin import AsyncAdminClient
from dtpg.client.steps import Plan
from dtpg.gateway import managing, reading
from dtpg.gateway.stream import Unanswered
from dtpg.gateway.stubs import pb
from dtpg.gateway.workers import UnknownTokenError, Workers
from dtpg.model import errors
from dtpg.model.labels import parse_requirement
from dtpg.sealing.buckets import StoreOutageError
from dtpg.settings import load_settings

logger = logging.getLogger("dtpg.gateway")

T = TypeVar("T")
Context = grpc.aio.ServicerContext[Any, Any]
_Call = Callable[[Any, Context], Awaitable[Any]]

_SERVICE = pb.DESCRIPTOR.services_by_name["TaskHubSidecarService"]
_CODES: dict[type, grpc.StatusCode] = {
    errors.InvalidArgumentError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.LimitExceededError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.OrchestrationNotFoundError: grpc.StatusCode.NOT_FOUND,
    UnknownTokenError: grpc.StatusCode.NOT_FOUND,
    errors.OrchestrationAlreadyExistsError: grpc.StatusCode.ALREADY_EXISTS,
    errors.OrchestrationStateError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.PayloadUnavailableError: grpc.StatusCode.FAILED_PRECONDITION,
    StoreOutageError: grpc.StatusCode.UNAVAILABLE,
    errors.SchemaMismatchError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.PermissionDeniedError: grpc.StatusCode.PERMISSION_DENIED,
    errors.DatabaseUnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.LoginRefusedError: grpc.StatusCode.UNAVAILABLE,
}
_PLANS: dict[str, Callable[[Any], Plan[Any]]] = {
    "TerminateInstance": managing.terminate,
    "SkipGracefulOrchestrationTerminations": managing.terminate_many,
    "SuspendInstance": managing.suspend,
    "ResumeInstance": managing.resume,
    "RewindInstance": managing.rewind,
    "RestartInstance": managing.restart,
    "PurgeInstances": managing.purge,
    "SignalEntity": managing.signal_entity,
    "GetInstance": reading.get_instance,
    "QueryInstances": reading.query_instances,
    "ListInstanceIds": reading.list_instance_ids,
    "GetEntity": reading.get_entity,
    "RaiseEvent": managing.raise_event,
    "QueryEntities": reading.query_entities,
}
# A hub is made by `dtpg migrate` and never emptied from here. An entity with no state vanishes,
# and a lock ends with its holder, so there is nothing to clean.
_WITHOUT_EFFECT = ("Hello", "CreateTaskHub", "DeleteTaskHub", "CleanEntityStorage")


class Hub:
    """Holds one task hub's client and workers, and a handler for each call of the protocol."""

    def __init__(self, database_url: str | None, schema: str) -> None:
        self.settings = load_settings(database_url, schema=schema)
        self.workers = Workers(self.settings)
        self.client = AsyncAdminClient(database_url, schema=schema)
        calls: dict[str, _Call] = {
            **{name: partial(self._follow, plan) for name, plan in _PLANS.items()},
            **dict.fromkeys(_WITHOUT_EFFECT, _do_nothing),
            "StartInstance": self._start,
            "WaitForInstanceStart": partial(self._wait, reading.wait_for_start),
            "WaitForInstanceCompletion": partial(self._wait, reading.wait_for_completion),
            "StreamInstanceHistory": self._stream_history,
            "GetWorkItems": self._get_work_items,
            "CompleteOrchestratorTask": self._complete,
            "CompleteActivityTask": self._complete,
            "CompleteEntityTask": self._complete,
            "AbandonTaskOrchestratorWorkItem": self._abandon,
            "AbandonTaskActivityWorkItem": self._abandon,
            "AbandonTaskEntityWorkItem": self._abandon,
        }
        self.handlers = {
            f"/{_SERVICE.full_name}/{name}": _handler(name, calls[name])
            for name in _SERVICE.methods_by_name
        }

    async def _follow(self, plan: Callable[[Any], Plan[T]], asked: object, _: Context) -> T:
        return await self.client.run(plan(asked))

    async def _start(self, asked: pb.CreateInstanceRequest, context: Context) -> object:
        headers = _headers(context)
        require = parse_requirement([headers.get("dtpg-require", "")])
        return await self.client.run(managing.start(asked, require, headers.get("dtpg-tenant")))

    async def _wait(self, plan: Callable[[Any], Plan[T]], asked: object, _: Context) -> T:
        """An instance may be awaited before its parent, or an entity, has started it."""
        pause = 0.02
        while True:
            try:
                return await self.client.run(plan(asked))
            except errors.OrchestrationNotFoundError:
                await asyncio.sleep(pause := min(1.5 * pause, 1.0))

    async def _stream_history(
        self, asked: pb.StreamInstanceHistoryRequest, context: Context
    ) -> None:
        for chunk in await self.client.run(reading.history(asked)):
            await context.write(chunk.SerializeToString())

    async def _get_work_items(self, asked: pb.GetWorkItemsRequest, context: Context) -> None:
        await self.workers.serve(asked, _headers(context), context.peer(), context.write)

    async def _complete(
        self,
        answer: pb.OrchestratorResponse | pb.ActivityResponse | pb.EntityBatchResult,
        context: Context,
    ) -> None:
        if answer.completionToken or isinstance(answer, pb.EntityBatchResult):
            self.workers.answer(answer.completionToken, answer)
        else:
            task = answer.taskId if isinstance(answer, pb.ActivityResponse) else None
            self.workers.answer_by_subject((answer.instanceId, task), context.peer(), answer)

    async def _abandon(self, asked: pb.AbandonActivityTaskRequest, _: Context) -> None:
        self.workers.answer(asked.completionToken, Unanswered.ABANDONED)


async def _do_nothing(_asked: object, _context: Context) -> None:
    pass


def _handler(name: str, call: _Call) -> "grpc.RpcMethodHandler[Any, Any]":
    """A call that returns None has an empty response, or has written its own."""
    method = _SERVICE.methods_by_name[name]
    parse = message_factory.GetMessageClass(method.input_type).FromString

    async def handle(asked: object, context: Context) -> bytes | None:
        try:
            response = await call(asked, context)
        except errors.DtpgError as error:
            code = _CODES.get(type(error), grpc.StatusCode.INTERNAL)
            if code is grpc.StatusCode.INTERNAL:
                logger.error("%s failed. %s", name, error)
            await context.abort(code, str(error)[:2000])
        if method.server_streaming:
            return None
        return b"" if response is None else bytes(response.SerializeToString())

    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(handle, parse)
    return grpc.unary_unary_rpc_method_handler(handle, parse)


def _headers(context: Context) -> dict[str, str]:
    """A header that is repeated is one list, as in HTTP, so that no label is dropped."""
    values: dict[str, list[str]] = {}
    for name, value in context.invocation_metadata() or ():
        values.setdefault(name, []).append(str(value))
    return {name: ",".join(dict.fromkeys(given)) for name, given in values.items()}
