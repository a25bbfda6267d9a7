"""Updates that are meant for the head. Each happens on all ranks, or on none."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from sglang.srt.speculative.eagle_worker_v2 import EAGLEWorkerV2
from torch import Tensor
from torch.nn import Module

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3_srt.base.reporting import logger
from sgl_eagle3_srt.base.status import plan_of
from sgl_eagle3_srt.base.tp_group import gather_in_replica, gather_in_step
from sgl_eagle3_srt.base.weight_events import weights_changed
from sgl_eagle3_srt.compat.hooks import Around, patched
from sgl_eagle3_srt.compat.protocols import Scheduler
from sgl_eagle3_srt.models.planned import Weights
from sgl_eagle3_srt.models.validate import validate_values
from sgl_eagle3_srt.weight_sync.fp8 import quantizing

Outcome = tuple[bool, str]
Gather = Callable[[str | None], list[str | None]]  # each rank's value, on every rank

_REMEDY = "send tensors that fit the served head, or restart the server with the new one"


class Snapshot:
    """Kept on the host, since the KV pool has taken the device's free memory."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        self._copies = [each.data.to("cpu", copy=True) for each in self._tensors]

    def restore(self) -> None:
        """In place: graphs hold the tensors' addresses."""
        for tensor, copy in zip(self._tensors, self._copies, strict=True):
            tensor.data.copy_(copy)
        weights_changed(self._tensors)


class HeadUpdater:
    """Stands in for the draft runner's WeightUpdater, which is frozen, and passes on the rest."""

    def __init__(self, worker: EAGLEWorkerV2, plan: Plan | None) -> None:
        self._plan = plan
        # SGLang would quantize such weights a second time at the end of any update.
        self._is_quantized_at_load = plan and plan.quantization and not plan.quantization_config
        self._draft, self._target = worker.draft_worker, worker.target_worker.model_runner
        self._stock = self._draft.draft_runner.weight_updater
        self.is_open = False  # whether packed weights are unpacked for loading
        self.is_selected_by_all = False
        self.on_update: Callable[[], None] = lambda: None  # by a trainer's tensors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def begin_weight_update(self) -> None:
        if not self._is_quantized_at_load:
            self._stock.begin_weight_update()
            self.is_open = True

    def end_weight_update(self, **options: Any) -> Any:
        was_open, self.is_open = self.is_open, False
        return self._stock.end_weight_update(**options) if was_open else None

    def update_weights_from_tensor(self, *args: Any, **kwargs: Any) -> Outcome:
        if self._is_quantized_at_load:
            message = "a head that was quantized as it loaded takes no tensors, and is unchanged"
            return False, str(UserError(message, "save the head, and use `sgl-eagle3 swap`"))
        if not self.is_open:  # the session began with the default selector
            self.begin_weight_update()
        load = functools.partial(self._stock.update_weights_from_tensor, *args, **kwargs)
        try:
            self._all_or_nothing(load, gather_in_step)
        except UserError as error:
            return False, str(error)
        self.on_update()
        return True, "Success"

    def load_weights_from_distributed(self, named_tensors: Any) -> Outcome:
        """SGLang's own would catch an error, and call the weights half updated."""
        return self.update_weights_from_tensor(named_tensors)

    def own_tensors_only(self) -> contextlib.AbstractContextManager[None]:
        return _without_borrowed(self._draft.draft_runner.model, self._target.model)

    def replace(self, named_tensors: Weights) -> Snapshot:
        """From the host, one tensor at a time. Returns the head before, or raises `UserError`."""
        head = self._draft.draft_runner.model

        def load() -> Outcome:
            with quantizing(head) if self._is_quantized_at_load else self._unpacked():
                head.load_weights(named_tensors)
            weights_changed(list(head.parameters()))
            return True, "Success"

        return self._all_or_nothing(load, gather_in_replica)

    @contextlib.contextmanager
    def _unpacked(self) -> Iterator[None]:
        self._stock.begin_weight_update()
        try:
            yield
        finally:
            self._stock.end_weight_update(run_post_load=False)

    def _all_or_nothing(self, load: Callable[[], Outcome], gather: Gather) -> Snapshot:
        head, served_ids = self._draft.draft_runner.model, self._draft.hot_token_id
        before = Snapshot([])

        def copy_and_load() -> Outcome:  # the copy can fail too, and a peer would wait for the vote
            nonlocal before
            before = Snapshot([*head.parameters(), *([] if served_ids is None else [served_ids])])
            return load()

        with self.own_tensors_only():
            causes = [each for each in gather(self._attempt(copy_and_load)) if each]
        # Loading d2t binds a new tensor, and drafting reads the old one.
        new_ids, head.hot_token_id = head.hot_token_id, served_ids
        if causes:
            before.restore()
            message = f"the update was refused, and the head is unchanged\n{causes[0]}"
            raise UserError(message, _REMEDY)
        if served_ids is not None:
            served_ids.copy_(new_ids)
        return before

    def _attempt(self, load: Callable[[], Outcome]) -> str | None:
        """The cause, if this rank fails."""
        head = self._draft.draft_runner.model
        try:
            has_loaded, message = load()
            if not has_loaded:
                return message
            validate_values(head, self._plan)
            if head.hot_token_id is not None:
                vocab_size = self._target.model_config.vocab_size
                _validate_token_map(head.hot_token_id, self._draft.hot_token_id, vocab_size)
        except Exception as error:
            logger.debug("an update of the head failed", exc_info=True)
            return f"{type(error).__name__}: {sanitized(error)}"
        return None


@contextlib.contextmanager
def _without_borrowed(head: Module, target: Module) -> Iterator[None]:
    """Takes the target's parameters out of the head, so that no loader can write into them."""
    targets = {_address(parameter) for parameter in target.parameters()}
    with contextlib.ExitStack() as hidden:
        for module in head.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if _address(parameter) in targets:
                    hidden.enter_context(patched(module, name, None))
        yield


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _validate_token_map(new: Tensor, served: Tensor | None, vocab_size: int) -> None:
    """`served` is None where the head drafts in the target's own ids."""
    identity, new = torch.arange(vocab_size, device="cpu"), new.cpu()
    served = identity if served is None else served.cpu()
    if new.is_floating_point():
        raise ValueError(f"d2t is {new.dtype}, and must hold integers")
    if new.shape != served.shape:
        raise ValueError(f"d2t is {list(new.shape)}, and the served head's {list(served.shape)}")
    if torch.equal(new, served):
        return
    if torch.equal(served, identity):  # SGLang has left the mapping out of its graphs
        raise ValueError("d2t reorders the tokens, and the head was launched without such a map")
    least, most = (int(extreme) for extreme in new.aminmax())
    if least < 0 or most >= vocab_size:
        raise ValueError(f"d2t gives ids from {least} to {most}, for {vocab_size} target tokens")
    if len(new.unique()) < len(new):
        raise ValueError("d2t maps several draft tokens to one target token")


def is_separate_head(model_config: Any) -> bool:
    """Unlike an MTP layer, which is part of the target's checkpoint and is trained with it."""
    return any("Eagle3" in name for name in model_config.hf_config.architectures)


@Around("srt.managers.scheduler.Scheduler.init_model_worker")
def install(original: Callable[[Any], None], scheduler: Scheduler) -> None:
    """After start-up, when no fallback can drop the draft."""
    original(scheduler)
    worker = scheduler.draft_worker
    if isinstance(worker, EAGLEWorkerV2):
        runner = worker.draft_worker.draft_runner
        if is_separate_head(runner.model_config):
            runner.weight_updater = HeadUpdater(worker, plan_of(scheduler.server_args))


def head_updater_of(worker: Any) -> HeadUpdater | None:
    if not isinstance(worker, EAGLEWorkerV2):
        return None
    updater = worker.draft_worker.draft_runner.weight_updater
    return updater if isinstance(updater, HeadUpdater) else None
