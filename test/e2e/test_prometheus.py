"""The alert rules and the dashboard, with the real promtool and a real Prometheus."""

import contextlib
import functools
import json
import subprocess
from pathlib import Path

import httpx
import pytest

from sgl_eagle3.servers.server import kill_group, reserved_port, spawn_group
from support import tiny
from support.eagle import ADMIN, GOVERNOR, TREE, flags
from support.operating import answer, command, until

pytestmark = pytest.mark.slow

MONITORING = Path(__file__).parents[2] / "monitoring"


def test_promtool_passes_the_rules():
    cases = Path(__file__).with_name("alert_cases.yml")
    for words in (("check", "rules", MONITORING / "alerts.yml"), ("test", "rules", cases)):
        run = subprocess.run(["promtool", *words], capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr


@contextlib.contextmanager
def prometheus(server, folder):
    """Gives a function that runs a query."""
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(MONITORING / "alerts.yml")],
        "scrape_configs": [
            {"job_name": "sglang", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
        ],
    }
    (folder / "config.yml").write_text(json.dumps(config))
    with reserved_port() as port:
        options = {
            "config.file": folder / "config.yml",
            "storage.tsdb.path": folder / "data",
            "web.listen-address": f"127.0.0.1:{port}",
        }
        words = ["prometheus", *(f"--{name}={value}" for name, value in options.items())]
        process = spawn_group(words, {}, folder / "prometheus.log")

        def query(expression):
            url = f"http://127.0.0.1:{port}/api/v1/query"
            return httpx.get(url, params={"query": expression}).json()["data"]["result"]

        try:
            until(lambda: "ready to receive" in (folder / "prometheus.log").read_text())
            yield query
        finally:
            kill_group(process.pid)
            process.wait()


@pytest.mark.both_versions
def test_a_real_prometheus_raises_alerts_and_fills_every_panel(
    launch, target, head, head_of, tmp_path
):
    def serve():
        answer(server, tiny.prompts(5, 6, 7, 8), 50)

    def alerts():
        return {each["metric"]["alertname"] for each in query("ALERTS")}

    random = head_of("llama", updates=0).folder
    with (
        launch(*flags(target, random, TREE), *GOVERNOR, *ADMIN, "--enable-metrics") as server,
        prometheus(server, tmp_path) as query,
    ):
        until(lambda: alerts() == {"Eagle3HeadFailing"}, serve)
        assert command("swap", server, head.folder).status == 0
        until(lambda: not alerts(), serve)
        assert command("swap", server, random).status == 0
        until(lambda: alerts() == {"Eagle3HeadRolledBack"}, serve)
        for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
            expression = panel["targets"][0]["expr"]
            filled = expression.replace("$instance", ".*").replace("$__rate_interval", "5m")
            until(functools.partial(query, filled), serve)  # a rate is unknown after a rollback
