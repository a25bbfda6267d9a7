"""`status`, `swap` and `learn` against what is not a healthy server, and the advice for one."""

import contextlib
import http.server
import json
import socket
import threading

import pytest

from sgl_eagle3.cli.main import main
from sgl_eagle3.errors import UserError
from sgl_eagle3.monitoring.advice import summarize
from sgl_eagle3.monitoring.screen import render_status
from sgl_eagle3.servers.client import Client
from sgl_eagle3.servers.fleet import Fleet
from sgl_eagle3.servers.server import reserved_port

HEALTHY = {
    "mode": "graph",
    "state": "drafting",
    "lookup": False,
    "governor": True,
    "head": {"id": "0123", "path": "/heads/a\x1b[2J\nb", "provenance": None},
    "on_trial": False,
    "draft_size": {"steps": 2, "draft_tokens": 3},
    "rounds": 100,
    "drafted": {"head": [100, 100], "lookup": [0, 0]},
    "accepted": {"head": [50, 20], "lookup": [0, 0]},
    "accept_length": 1.7,
    "speedup": 1.3,
    "first_choice_rate": 0.5,
    "findings": [],
}


@pytest.mark.parametrize(
    ("changes", "pays", "advice"),
    [
        ({}, True, "--eagle3-record"),
        ({"speedup": None}, None, "bench"),
        ({"speedup": 1.0, "recording": {"folder": "/r", "written": 5}}, False, "learn URL"),
        ({"state": "failing"}, False, "probe"),
        ({"state": "failing", "previous_head": HEALTHY["head"]}, False, "--rollback"),
        ({"state": "stepped_aside", "first_choice_rate": 0.1}, False, "probe"),
        ({"on_trial": True}, True, "trial"),
        ({"state": "paused"}, False, "--resume"),
        ({"rounds": 3}, None, "send some"),
        ({"algorithm": "EAGLE"}, True, "nothing needs doing"),
        ({"algorithm": "EAGLE", "state": "failing"}, False, "MTP layer was trained"),
    ],
)
def test_the_advice(changes, pays, advice):
    report = summarize([HEALTHY | changes])
    assert report["pays"] is pays and advice in report["advice"]
    screen = render_status(report)
    assert "\x1b" not in screen and "50 of 100  50%" in screen and screen.count("\n") < 24


def test_replicas_add_up_and_the_neediest_speaks():
    shallow = {"drafted": {"head": [7], "lookup": [1]}, "state": "failing"}
    report = summarize([HEALTHY, HEALTHY | shallow])
    assert report["drafted"] == {"head": [107, 100], "lookup": [1, 0]}
    assert (report["rounds"], report["state"]) == (200, "failing")


@contextlib.contextmanager
def answering(status, body, routes=None):
    """`routes` has, by path, functions from the key to another status and body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            route = (routes or {}).get(self.path, lambda _: (status, body))
            code, reply = route(self.headers.get("Authorization", "").removeprefix("Bearer "))
            self.send_response(code)
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}/v1/"
        server.shutdown()


COMMANDS = [("status",), ("swap", "--rollback"), ("learn", "--out", "unused")]


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: words[0])
@pytest.mark.parametrize(
    ("status", "body", "said"),
    [
        (200, b"<html>", "reports nothing on EAGLE3"),
        (200, b'{"internal_states": [{}]}', "reports nothing on EAGLE3"),
        (404, b"{}", "reports nothing on EAGLE3"),
        (401, b"{}", "SGL_EAGLE3_API_KEY"),
        (403, b"{}", "--admin-api-key"),
        (502, b"you sent Bearer secret", "you sent Bearer ***"),
        (503, b"full", "--max-queued-requests"),
        (502, b"bad \x1b gateway", "502: bad \\x1b gateway"),
    ],
)
def test_another_server_gets_a_cause_and_a_remedy(capsys, words, status, body, said):
    with answering(status, body) as url:
        assert main([words[0], url, *words[1:], "--json", "--api-key", "secret"]) == 1
    out, err = capsys.readouterr()
    assert said in err and "remedy:" in err and "secret" not in out + err
    assert json.loads(out)["success"] is False


def test_so_do_a_closed_port_a_broken_address_and_a_broken_key(capsys):
    with reserved_port() as port:
        for url in (f"http://127.0.0.1:{port}", "http://127.0.0.1:port", "ftp://127.0.0.1"):
            assert main(["status", url]) == 1
            assert "no answer from" in capsys.readouterr().err
    with answering(200, b"{}") as url:
        assert main(["status", url, "--api-key", "sec\nret"]) == 1
        with pytest.raises(UserError, match="line break") as failure:
            Client("running", url, "secret\n").info()  # as `bench --url` asks
    assert "line break" in capsys.readouterr().err and "secret" not in str(failure.value)


def serving(head_id, target="one"):
    report = HEALTHY | {"head": HEALTHY["head"] | {"id": head_id}, "target_id": target}
    return answering(404, b"{}", {"/eagle3/status": lambda _: (200, {"replicas": [report]})})


def routing(workers):
    """As a router under --dp-aware, with a key of its own, that forwards /server_info."""

    def listing(key):
        urls = (f"http://{url.removesuffix('/v1/')}@{rank}" for url in workers for rank in (0, 1))
        return (200, {"workers": [{"url": url} for url in urls]}) if key == "own" else (401, b"")

    forwarded = 200, {"internal_states": [{"eagle3": HEALTHY}]}
    return answering(404, b"", {"/workers": listing, "/server_info": lambda _: forwarded})


def test_a_routers_workers_are_found_anew_and_outlive_it(capsys):
    with serving("a") as first, serving("b") as second:
        with routing(workers := []) as router:
            assert main(["status", router]) == 1
            assert "SGL_EAGLE3_ROUTER_KEY" in capsys.readouterr().err
            fleet = Fleet([router], None, "own")
            with pytest.raises(UserError, match="no workers"):
                fleet.look()
            for count, url in enumerate((first, second), 1):
                workers.append(url)
                assert len(fleet.look()) == count and not fleet.is_one_server
            assert len(Fleet([router, first], "own").look()) == 2
        assert len(fleet.look()) == 2
        assert [each.url for each in fleet.down] == [f"http://{router}".removesuffix("/v1/")]


def test_status_shows_different_heads_of_one_target_and_a_server_that_hangs(capsys, monkeypatch):
    with serving("a") as first, serving("b") as second, serving("c", "another") as third:
        assert main(["status", first, third]) == 0
        assert "heads-differ" not in capsys.readouterr().out
        assert main(["status", first, second, third]) == 0
        said = capsys.readouterr().out
        assert "serve 2 heads" in said and all(f"head {name}," in said for name in "abc")

        monkeypatch.setattr("sgl_eagle3.servers.fleet._LOOK_SECONDS", 1)
        with socket.create_server(("127.0.0.1", 0)) as silent:
            assert main(["status", f"127.0.0.1:{silent.getsockname()[1]}", first, "--json"]) == 1
    rows = json.loads(capsys.readouterr().out)["servers"]
    assert [row["state"] for row in rows] == ["drafting", "down"] and "1 s" in rows[1]["cause"]
