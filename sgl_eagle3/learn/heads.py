"""The folder of learned heads: head-0001, head-0002 and so on, and a link to the one to keep."""

import contextlib
import fcntl
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from sgl_eagle3.checkpoint.export import clear_scratch_folders, scratch_folder
from sgl_eagle3.checkpoint.source import CONFIG
from sgl_eagle3.checkpoint.values import HeadIdentity, identify
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.findings import Refusal
from sgl_eagle3.servers.connection import AdminClient, Unreachable
from sgl_eagle3.servers.files import deliver, fetch_head
from sgl_eagle3.servers.fleet import Fleet, Report, Seen, cause_of, require_one_target
from sgl_eagle3.servers.rollout import REJECTED, Rollout, is_as_launched, strongest, verdict_on

CURRENT = "current"
_NUMBERED = re.compile(r"head-(\d+)")
# Places in our line of heads, before the numbered: one that we learned from, and one we never met.
_PARENT, _STRANGER = -1, -2
_TRIALS, _TRIALS_FORMAT = ".trials.json", {"format": "sgl-eagle3-trials", "version": "1"}


@dataclass
class _Head:
    """What outlasts a server's restart, and the head's own folder."""

    number: int  # 0 for the copy of the head that served first
    id: str
    parent: str | None
    trial: str | None = None


class HeadFolder:
    def __init__(self, path: Path, scratch: Path) -> None:
        self.path, self.scratch = path, scratch
        self._heads = {head.number: head for head in _read_trials(path / _TRIALS)}
        self._stored = ""
        self._rollouts: dict[int, Rollout] = {}
        self._not_copied: set[tuple[AdminClient, str]] = set()  # a server, and its head's id
        self._launched: set[str | None] = set()  # what servers with our heads would restart with
        self._down: set[AdminClient] = set()
        linked = (path / CURRENT).resolve()
        for folder in path.iterdir():
            if _NUMBERED.fullmatch(folder.name) and _number(folder) not in self._heads:
                with contextlib.suppress(UserError):  # it is no head
                    self._add(folder, "passed" if folder.resolve() == linked else None)

    def next_head(self) -> Path:
        return self._folder(1 + max(0, *self._heads, *map(_number, self.path.iterdir())))

    def look(self, fleet: Fleet) -> Seen:
        """Notes the servers' verdicts, and moves the link."""
        require_one_target(seen := fleet.look())
        reports = [each[0] for each in seen.values()]
        for head in self._heads.values():
            head.trial = strongest([head.trial, *(_verdict(head, each) for each in reports)])
            if rollout := self._rollouts.get(head.number):
                rollout.trial = head.trial
        if not self._newest("passed"):
            self._copy_a_served_head(seen)
        ours = {head.id for head in self._heads.values()}
        self._launched |= {r.get("launch_head_id") for r in reports if r["head"]["id"] in ours}
        self._store()
        return seen

    def roll_out(
        self, fleet: Fleet, head: Path, replaces: str, until: float, say: Callable[[str], None]
    ) -> Rollout:
        new = self._add(head, "running")
        new.parent = replaces
        self._store()  # first, so that a later run can finish what this one begins
        rollout = self._rollout(fleet, new, say)
        rollout.run(lambda: self.look(fleet), until)
        return rollout

    def catch_up(self, fleet: Fleet, say: Callable[[str], None]) -> None:
        """Brings servers to `current`, and takes an unfinished rollout a step further."""
        seen = self.look(fleet)
        for server in fleet.down.keys() - self._down:
            say(f"{sanitized(server.url)} is down: {cause_of(fleet.down[server])}")
        self._down = set(fleet.down)
        if (current := self._newest("passed")) and current.parent:  # so it was learned
            # If a rollback revives an older head, its rollout must not go by who had it once.
            self._rollouts = {n: each for n, each in self._rollouts.items() if n >= current.number}
            self._rollout(fleet, current, say).step(seen)
        pending = self._newest("running", "passed", "rolled_back", "withdrawn")
        if pending and pending.trial == "running":
            self._rollout(fleet, pending, say).step(self.look(fleet))

    def _rollout(self, fleet: Fleet, head: _Head, say: Callable[[str], None]) -> Rollout:
        def give(server: AdminClient, report: Report) -> Report:
            return deliver(server, self._folder(head.number), replaces=report["head"]["id"])

        def wants(report: Report) -> bool:
            return self._is_behind(report, head)

        new = Rollout(fleet, give, wants, say, head.id, self.localized)
        new.trial = head.trial
        return self._rollouts.setdefault(head.number, new)

    def _is_behind(self, report: Report, head: _Head) -> bool:
        """Not if the server has had this head, nor if an operator chose the one that it serves."""
        places = {each.parent: _PARENT for each in self._heads.values() if each.parent}
        places |= {each.id: each.number for each in self._heads.values()}
        served, trials = report["head"]["id"], report.get("trials", {})
        had = [name for name in trials if trials[name] not in REJECTED or name == head.id]
        had += [served, (report.get("previous_head") or {}).get("id")]
        furthest = max(places.get(name, _STRANGER) for name in had)
        if furthest >= head.number:
            return False
        has_restarted = is_as_launched(report) and served in self._launched
        return served == head.parent or places.get(served) == furthest or has_restarted

    def localized(self, served: HeadIdentity) -> HeadIdentity:
        """With its path on this machine, if it is one of ours."""
        ours = (self._folder(each.number) for each in self._heads.values() if each.id == served.id)
        folder = next(filter(Path.exists, ours), None)
        return replace(served, path=str(folder.resolve())) if folder else served

    def _folder(self, number: int) -> Path:
        return self.path / f"head-{number:04}"

    def _newest(self, *verdicts: str) -> _Head | None:
        heads = (head for _, head in sorted(self._heads.items(), reverse=True))
        return next(
            (h for h in heads if h.trial in verdicts and self._folder(h.number).exists()), None
        )

    def _add(self, folder: Path, trial: str | None) -> _Head:
        found = identify(folder)
        head = _Head(_number(folder), str(found.id), (found.provenance or {}).get("parent"), trial)
        self._heads[head.number] = head
        return head

    def _copy_a_served_head(self, seen: Seen) -> None:
        """So that `current` names a head before any learned one has passed."""
        ours = {head.id for head in self._heads.values() if self._folder(head.number).exists()}
        swapped_first = sorted(seen, key=lambda server: is_as_launched(seen[server][0]))
        for server in swapped_first:
            served, is_on_trial = seen[server][0]["head"]["id"], seen[server][0]["on_trial"]
            if not served or served in ours or is_on_trial or (server, served) in self._not_copied:
                continue
            try:
                with scratch_folder(self.scratch) as work:
                    fetch_head(server, work / "new")
                    with contextlib.suppress(FileNotFoundError):  # one that was withdrawn
                        self._folder(0).rename(work / "old")
                    self._add((work / "new").rename(self._folder(0)), "passed")
                return
            except Unreachable:
                continue
            except (UserError, Refusal):  # a round fetches it too, and then says why
                self._not_copied.add((server, served))

    def _store(self) -> None:
        text = json.dumps(_TRIALS_FORMAT | {"heads": list(map(asdict, self._heads.values()))})
        if text != self._stored:
            (self.scratch / _TRIALS).write_text(text)
            (self.scratch / _TRIALS).replace(self.path / _TRIALS)
            self._stored = text
        newest, link = self._newest("passed"), self.path / CURRENT
        if newest and link.resolve() != (folder := self._folder(newest.number)).resolve():
            (self.scratch / CURRENT).symlink_to(folder.name)
            (self.scratch / CURRENT).replace(link)


def _number(head: Path) -> int:
    return int(match[1]) if (match := _NUMBERED.fullmatch(head.name)) else 0


def _verdict(head: _Head, report: Report) -> str | None:
    """The head of a launch line has no trial, and is the operator's own choice."""
    is_launched = report["head"]["id"] == head.id and is_as_launched(report)
    return "passed" if is_launched else verdict_on(head.id, report)


def _read_trials(path: Path) -> list[_Head]:
    try:
        values = json.loads(path.read_bytes())
        if _TRIALS_FORMAT.items() <= values.items():
            return [_Head(**each) for each in values["heads"]]
    except FileNotFoundError:
        return []
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise UserError(f"{sanitized(path)} is damaged, or from a newer version", "delete it")


@contextlib.contextmanager
def open_head_folder(path: Path) -> Iterator[HeadFolder]:
    current = path / CURRENT
    if (path / CONFIG).exists() or (current.exists() and not current.is_symlink()):
        raise UserError(f"{sanitized(path)} holds a model", "choose a folder of its own for --out")
    path.mkdir(0o700, parents=True, exist_ok=True)
    with (path / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another `learn` is using {sanitized(path)}", "wait for it") from None
        clear_scratch_folders(path)
        with scratch_folder(path) as scratch:
            yield HeadFolder(path, scratch)
