"""Servers in memory, on a clock of their own, for the many orders in which a rollout can go wrong.

They keep a real server's books. e2e/test_fleet.py runs the same code against real ones.
"""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from sgl_eagle3.checkpoint.values import identify
from sgl_eagle3.findings import refusal
from sgl_eagle3.servers.connection import AdminClient, Unreachable

TRIAL_ROUNDS = 1000


def write_head(folder, number, parent=None):
    folder.mkdir(parents=True)
    config = {"eagle_config": {"provenance": {"parent": parent}}} if parent else {}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({"fc.weight": np.full([2, 2], number)}, folder / "model.safetensors")
    return folder


class Replica:
    def __init__(self, url, launched):
        self.url, self.launched = url, launched
        self.load = 100  # rounds a second
        self.dislikes, self.refuses, self.dies_on_trial, self.role = set(), False, False, None
        self.target, self.given = "one", []
        self.restart()

    def restart(self):
        self.is_up, self.head, self.previous = True, self.launched, None
        self.trials, self.swaps, self.rounds, self.trial_left = {}, Counter(), 0, 0

    def tick(self, seconds):
        rounds = self.load * seconds * (self.role != "prefill")
        self.rounds += rounds
        if self.trial_left:
            self.is_up &= not self.dies_on_trial
            self.trial_left = max(0, self.trial_left - rounds)
            if not self.trial_left and self.head in self.dislikes:
                self._go_back("rolled_back")
            elif not self.trial_left:
                self.trials[identify(self.head).id] = "passed"

    def report(self):
        if not self.is_up:
            raise Unreachable(f"no answer from {self.url}", "start it")
        running = {identify(self.head).id: "running"} if self.trial_left else {}
        return {
            "state": "drafting",
            "head": self._identity(self.head),
            "previous_head": self.previous and self._identity(self.previous),
            "on_trial": bool(running),
            "trials": self.trials | running,
            "swaps": dict(self.swaps),
            "rounds": self.rounds,
            "target_id": self.target,
            "launch_head_id": identify(self.launched).id,
            "disaggregated": bool(self.role),
        }

    def swap(self, head, replaces=None):
        self.given.append(head := Path(head))
        if self.refuses or replaces not in (None, self.report()["head"]["id"]):
            raise refusal("not here", "try elsewhere")
        if is_new := head != self.head:
            self.previous, self.head = self.head, head
            self.trial_left = TRIAL_ROUNDS * (self.role != "prefill")
            self.swaps["swapped"] += 1
        return {"head": self._identity(head), "findings": [], "pause_seconds": 0.1 * is_new}

    def rollback(self):
        self._go_back("withdrawn")

    def _go_back(self, verdict):
        self.trials[identify(self.head).id] = verdict
        self.head, self.previous, self.trial_left = self.previous, None, 0

    @staticmethod
    def _identity(head):
        return identify(head).to_json() | {"path": "/only/on/the/server"}


class ScriptedFleet(list):
    def __init__(self, monkeypatch, launched, size):
        super().__init__(Replica(f"http://{name}.invalid:1", launched) for name in "abcde"[:size])
        self.urls, self.now = [each.url for each in self], 0
        for name, stand_in in {
            "servers.rollout.time": self,
            "cli.remote.time": self,
            "learn.heads.deliver": lambda s, head, replaces: self._at(s).swap(head, replaces),
            "learn.heads.fetch_head": lambda s, folder: shutil.copytree(self._at(s).head, folder),
        }.items():
            monkeypatch.setattr(f"sgl_eagle3.{name}", stand_in)
        monkeypatch.setattr(AdminClient, "replicas_for_admin", lambda s: [self._at(s).report()])
        monkeypatch.setattr(AdminClient, "act", lambda s, a, **kw: getattr(self._at(s), a)(**kw))

    @property
    def heads(self):
        return [each.head for each in self]

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        for replica in self:
            replica.tick(seconds)

    def _at(self, server):
        return self[self.urls.index(server.url)]
