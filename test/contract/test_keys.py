"""The guard of our routes, for addresses that no test server should listen on."""

from types import SimpleNamespace

import pytest
from fastapi import FastAPI, Request
from fastapi.testclient import TestClient

from support import sglang_gates
from support.gpu_launches import Case

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


async def change(request: Request):
    await request.body()
    return "changed"


@pytest.fixture
def client_of(monkeypatch):
    from sgl_eagle3_srt.live import keys

    def client(host, api_key=None, admin_api_key=None):
        serving = SimpleNamespace(host=host, api_key=api_key, admin_api_key=admin_api_key)
        monkeypatch.setattr(keys, "get_serving", lambda: serving)
        app = FastAPI()
        app.router.route_class = keys.GuardedRoute
        app.post("/change", openapi_extra={keys.BODY_LIMIT: 10})(change)
        app.get("/report")(lambda: "reported")
        app.router.add_api_route(
            "/text", change, methods=["POST"], route_class_override=keys.PrivateRoute
        )
        return TestClient(app)

    return client


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1"])
def test_without_a_key_a_reachable_server_only_reports(client_of, host):
    client = client_of(host)
    assert {client.request(method, "/change").status_code for method in METHODS} == {403}
    assert "--admin-api-key" in client.post("/change").json()["findings"][0]["remedy"]
    assert client.get("/report").is_success


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_on_loopback_all_but_web_pages_may_change_it(client_of, host):
    client = client_of(host)
    assert client.post("/change").json() == "changed"
    assert client.post("/change", headers={"Origin": "https://example.com"}).status_code == 403


def test_a_body_keeps_the_limit_whether_or_not_its_length_is_stated(client_of):
    client, key = client_of("127.0.0.1", "key"), {"Authorization": "Bearer key"}
    for length, status in ((10, 200), (11, 413)):
        for body in (bytes(length), iter([bytes(5), bytes(length - 5)])):
            reply = client.post("/change", content=body, headers=key)
            assert reply.status_code == status and ("takes 10 " in reply.text) == (status == 413)
    assert client.post("/change", content=bytes(11)).status_code == 401


def test_the_admin_key_comes_first(client_of):
    def admitted(client):
        keys = ("admin", "user", "")
        replies = {
            k: client.post("/change", headers={"Authorization": f"Bearer {k}"}) for k in keys
        }
        return [key for key, reply in replies.items() if reply.is_success]

    assert admitted(client_of("0.0.0.0", "user", "admin")) == ["admin"]
    assert admitted(client_of("0.0.0.0", "user")) == ["user"]


def test_only_the_admin_key_opens_users_text(client_of):
    def status(key, *launched):
        headers = {"Authorization": f"Bearer {key}"}
        return client_of("127.0.0.1", *launched).post("/text", headers=headers).status_code

    assert [status("user"), status("user", "user")] == [403, 403]
    assert [status(key, "user", "admin") for key in ("user", "admin")] == [401, 200]


@pytest.mark.both_versions
def test_the_variable_is_the_admin_key_unless_the_flag_is_given(host, root):
    variables = [("SGLANG_ADMIN_API_KEY", "variable")]
    given = [(), ("--api-key", "user"), ("--admin-api-key", "admin")]
    launches = [(Case(flags=flags).command(root), variables) for flags in given]
    outcomes = host.run("9.0", sglang_gates.validated, launches, plugin=True)
    assert [each["admin_api_key"] for each in outcomes] == ["variable", "variable", "admin"]
