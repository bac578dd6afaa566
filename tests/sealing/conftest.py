import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil
import pytest
from obstore.store import S3Store

from tests.cli.conftest import cli
from tests.sealing.support import Folder
from tests.support import unavailable
from tests.support.programs import eventually

__all__ = ["cli"]

ACCESS_KEY, SECRET_KEY = "dtpg-test", "not-a-real-secret"
_IDENTITIES = f"""{{"identities": [{{"name": "test", "actions": ["Admin", "Read", "Write", "List"],
    "credentials": [{{"accessKey": "{ACCESS_KEY}", "secretKey": "{SECRET_KEY}"}}]}}]}}"""
_PORTS = ("master", "volume", "filer", "s3")


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "store")


class Bucket:
    """A prefix of its own on the S3 server."""

    def __init__(self, server, endpoint):
        self.server, prefix = server, os.urandom(4).hex()
        # With credentials and an endpoint, the library looks for neither elsewhere.
        options = {
            "endpoint": endpoint,
            "region": "us-east-1",
            "access_key_id": ACCESS_KEY,
            "secret_access_key": SECRET_KEY,
        }
        self.url = f"s3://payloads/{prefix}?" + "&".join(map("=".join, options.items()))
        self._store = S3Store(
            "payloads", prefix=prefix, client_options={"allow_http": True}, **options
        )

    def names(self):
        return sorted(found["path"] for found in self._store.list().collect())

    def contents(self):
        return [bytes(self._store.get(name).bytes()) for name in self.names()]


@pytest.fixture(scope="session")
def _s3_server(tmp_path_factory):
    if (weed := shutil.which("weed")) is None:
        unavailable("SeaweedFS's `weed` is not on PATH. conda-forge has it as seaweedfs")
    home = tmp_path_factory.mktemp("s3")
    Path(home, "identities.json").write_text(_IDENTITIES)
    with ExitStack() as reserved:
        ports = {
            f"{service}.port{kind}": reserved.enter_context(
                socket.create_server(("127.0.0.1", 0))
            ).getsockname()[1]
            for service in _PORTS
            for kind in ("", ".grpc")
        }
    command = [
        *(weed, "server", "-s3", f"-dir={home}", f"-s3.config={home}/identities.json"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=20", "-master.electionTimeout=100ms"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with Path(home, "log").open("w") as log:
        server = subprocess.Popen(command, cwd=home, stdout=log, stderr=log)
    try:
        endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        probe = Bucket(psutil.Process(server.pid), endpoint)

        def is_ready():
            assert server.poll() is None, Path(home, "log").read_text()
            with suppress(httpx.TransportError):
                httpx.get(endpoint, trust_env=False)
                return probe._store.put("probe", b"probe")  # an admin's upload makes the bucket

        eventually(is_ready, timeout=90)
        yield probe.server, endpoint
    finally:
        server.kill()
        server.wait()
        for name, port in ports.items():  # it also listens on these
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(
                missing_ok=True
            )


@pytest.fixture
def bucket(_s3_server):
    return Bucket(*_s3_server)
