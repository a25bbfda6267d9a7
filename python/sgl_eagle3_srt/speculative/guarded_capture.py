"""What both graph runners share: buffers are checked first, and all ranks capture in step."""

from collections.abc import Callable
from typing import Any

from sgl_eagle3_srt.base.tp_group import RankFailure, TpGroup
from sgl_eagle3_srt.models.validate import Widths

WARM_UP = "warm-up"


class GuardedCapture:
    """Goes before an SGLang runner, whose constructor allocates and then calls `capture`."""

    phase: str
    eagle_worker: Any
    backend: Any

    def validate_buffers(self, widths: Widths) -> None:
        raise NotImplementedError

    def capture(self) -> None:
        group: TpGroup = self.eagle_worker.group
        backend = self.backend
        try:
            with group.sync_errors(f"{self.phase} buffers"):
                if widths := self.eagle_worker.widths:
                    self.validate_buffers(widths)
            self.backend = _VotingBackend(backend, group)
            super().capture()  # type: ignore[misc]
            group.vote()
        except Exception:
            backend.cleanup()
            raise
        finally:
            self.backend = backend  # replay goes straight to the device's backend

    def capture_one_shape(self, *args: Any, **kwargs: Any) -> None:
        # Inside SGLang's capture context, whose exit is itself a collective.
        with self.eagle_worker.group.sync_errors(f"{self.phase} capture"):
            super().capture_one_shape(*args, **kwargs)  # type: ignore[misc]


class _VotingBackend:
    """Votes before the model's collectives, and tells a head that cannot run from a bad graph."""

    def __init__(self, backend: Any, group: TpGroup) -> None:
        self._backend, self._group = backend, group
        self._has_run = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def capture_one(self, key: object, forward: Callable[[], Any], **options: Any) -> None:
        self._group.vote()
        if not self._has_run:
            with self._group.sync_errors(WARM_UP):
                forward()
                if after_warm_up := options.get("post_warmup_hook"):
                    after_warm_up()
            self._has_run = True
        self._backend.capture_one(key, forward, **options)


def eager_would_fail_too(failure: RankFailure) -> bool:
    """A warm-up is an eager forward, at the largest batch: only memory excuses it."""
    return any(fault.stage == WARM_UP and not fault.out_of_memory for fault in failure.faults)
