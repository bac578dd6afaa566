"""Where a gateway listens, whom it lets in, and which hubs it serves."""

import json
import runpy
import shutil

import grpc
import psutil
import pytest
from durabletask.entities import EntityInstanceId
from durabletask.internal import orchestrator_service_pb2 as pb
from durabletask.internal.orchestrator_service_pb2_grpc import TaskHubSidecarServiceStub

from dtpg import ConfigurationError
from dtpg.gateway import load_config
from tests.gateway.support import Gateway, refusal
from tests.support import unavailable
from tests.support.hub import Hub
from tests.support.postgres import ordinary_role, scratch_database
from tests.support.programs import DTPG, run
from tests.test_docs import DOCS, write_module

TOKEN = "0123456789abcdef"


def configured(**options):
    defaults = {"host": "127.0.0.1", "port": 0, "hubs": (), "insecure": False, "drain_timeout": 0}
    return load_config(
        **dict.fromkeys(["database_url", "tls_cert", "tls_key"]) | defaults | options
    )


def test_by_default_it_listens_on_loopback_and_serves_only_the_default_hub(gateway):
    sockets = psutil.Process(gateway.process.pid).net_connections()
    [listening] = [found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN]
    assert listening.removeprefix("::ffff:") == "127.0.0.1"
    asked, other = pb.GetInstanceRequest(instanceId="i"), [("taskhub", "other")]
    code, message = refusal(gateway.stub.GetInstance, asked, metadata=other)
    assert (code, 'no task hub "other"' in message) == (grpc.StatusCode.NOT_FOUND, True)
    stream = gateway.stub.GetWorkItems(pb.GetWorkItemsRequest(), metadata=other)
    assert refusal(next, stream)[0] is grpc.StatusCode.NOT_FOUND


def test_listening_elsewhere_needs_a_token_and_tls_or_the_flag(monkeypatch, tmp_path):
    (pem := tmp_path / "pem").write_text("only read here")
    tls = {"tls_cert": pem, "tls_key": pem}
    for host in ("0.0.0.0", "::", "gateway.example"):
        for token, options in (("", {}), ("", tls), (TOKEN, {})):
            monkeypatch.setenv("DTPG_GATEWAY_TOKEN", token)
            with pytest.raises(ConfigurationError, match="add --insecure"):
                configured(host=host, **options)
    assert configured(host="0.0.0.0", **tls).address == "0.0.0.0:0"
    monkeypatch.delenv("DTPG_GATEWAY_TOKEN")
    assert configured(host="::", insecure=True).address == "[::]:0"


@pytest.mark.parametrize(
    ("variables", "options", "problem"),
    [
        ({"DTPG_GATEWAY_TOKEN": "short"}, {}, "at least 16"),
        ({"DTPG_GATEWAY_HUBS": "a=postgresql://u:secret@h/d"}, {}, "a JSON object"),
        ({}, {"hubs": ["postgresql://u:secret@h/d?sslmode=require"]}, "NAME=URL"),
        ({}, {"hubs": ["a", "A"]}, "more than once"),
        ({}, {"hubs": ["test", "live"]}, "same database"),
        ({"DTPG_GATEWAY_HUBS": '{"a": "secret"}'}, {"hubs": ["b=secret"]}, "same database"),
        ({}, {"hubs": ["test:dtpg", "live"]}, "same database and schema"),
        ({}, {"hubs": ["test:My-Hub"]}, "such as my_hub"),
        ({}, {"tls_cert": "cert.pem"}, "needs both"),
    ],
)
def test_a_wrong_setting_is_explained_without_its_secret(monkeypatch, variables, options, problem):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigurationError, match=problem) as raised:
        configured(**options)
    assert "secret" not in str(raised.value)


def test_a_taken_port_is_not_shared(gateway, native):
    ended = run(*DTPG, "gateway", "--port", str(gateway.port), env={"DATABASE_URL": native.url})
    assert ended.returncode == 1
    assert "cannot listen" in ended.stderr


def test_the_guides_settings_reach_a_gateway_that_has_only_the_rights_it_needs(hub, tmp_path):
    guide = runpy.run_path(str(write_module(DOCS / "guides/moving-from-azure.md", tmp_path)))

    def flow(ctx, _):
        return (yield ctx.call_entity(EntityInstanceId("answer", "a"), "get"))

    with ordinary_role(hub.url) as (role, url):
        for access in ("worker", "client"):
            hub.rows("select dtpg.grant_access(%s, %s)", role, access)
        with Gateway(
            url, tmp_path, "--hub", "orders", env={"DTPG_GATEWAY_TOKEN": TOKEN}
        ) as gateway:
            worker, client = guide["connect"](f"http://{gateway.address}", TOKEN)
            worker.add_orchestrator(flow)
            worker.add_entity(lambda ctx, _: 42, "answer")
            gateway.host(worker)
            with client:
                instance_id = client.schedule_new_orchestration(flow)
                assert client.wait_for_orchestration_completion(instance_id).get_output() == 42
                assert client.list_instance_ids().items == [instance_id]


def test_over_tls_each_call_needs_the_token_and_reaches_only_its_own_hub(
    hub, server_url, template, tmp_path
):
    if not shutil.which("openssl"):
        unavailable("Making a certificate needs the program openssl.")
    subject = "-subj /CN=gateway -addext subjectAltName=IP:127.0.0.1"
    key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem"
    assert run(*f"openssl req -x509 {key} -out cert.pem {subject}".split()).returncode == 0
    arguments = ["--hub", "Orders", "--tls-cert", "cert.pem", "--tls-key", "key.pem"]
    trust = grpc.ssl_channel_credentials((tmp_path / "cert.pem").read_bytes())
    with scratch_database(server_url, template) as second_url, Hub(second_url) as second:
        env = {"DTPG_GATEWAY_TOKEN": TOKEN, "DTPG_GATEWAY_HUBS": json.dumps({"mail": second_url})}
        with (
            Gateway(hub.url, tmp_path, *arguments, env=env) as gateway,
            grpc.secure_channel(gateway.address, trust) as channel,
        ):
            stub = TaskHubSidecarServiceStub(channel)

            def start(name, token=TOKEN):
                headers = [
                    ("taskhub", name),
                    *([("authorization", f"Bearer {token}")] * bool(token)),
                ]
                stub.StartInstance(pb.CreateInstanceRequest(name=name), metadata=headers)

            for name, token in (("orders", ""), ("orders", TOKEN[::-1]), ("unknown", "")):
                assert refusal(start, name, token)[0] is grpc.StatusCode.UNAUTHENTICATED
            assert refusal(start, "default")[0] is grpc.StatusCode.NOT_FOUND
            assert refusal(gateway.state, "in plain text")[0] is grpc.StatusCode.UNAVAILABLE
            start("orders")
            start("mail")
            assert TOKEN not in gateway.log()
        names = "select name from dtpg.instances"
        assert (hub.rows(names), second.rows(names)) == ([("orders",)], [("mail",)])
