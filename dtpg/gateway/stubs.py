"""The protocol's generated messages.

Microsoft publishes them only as a private module of its SDK, so pyproject.toml pins that exactly.
"""

from durabletask.internal import orchestrator_service_pb2 as pb

__all__ = ["pb"]
