"""Each size's seconds are its own, however the scheduler interleaves launches and results."""

import random

import pytest

from sgl_eagle3.drafting.sizes import NO_DRAFTS, Choice, DraftSize
from sgl_eagle3.drafting.step_timer import StepTimer

PREFILL, FULL = None, DraftSize(3, 4)
LAUNCH_SECONDS = {Choice(NO_DRAFTS, 1): 1, Choice(FULL, 2): 3, Choice(FULL, 4): 7, PREFILL: 50}


@pytest.mark.parametrize("overlaps", [False, True])
def test_on_a_slow_host_a_size_is_charged_only_its_own_launch(overlaps):
    choose, timer, now, samples = random.Random(0), StepTimer(), 0, set()
    steps = [step for _ in range(60) for step in [choose.choice([*LAUNCH_SECONDS])] * 3]
    for last, step in zip([PREFILL, *steps], steps, strict=False):
        now += LAUNCH_SECONDS[step]
        timer.decode_launched(step) if step else timer.prefill_launched()
        if last if overlaps else step:
            samples.add(timer.decode_ended(now))
    timed = {(size, seconds) for size, seconds in samples if seconds}
    assert timed == {(size, seconds) for size, seconds in LAUNCH_SECONDS.items() if size}
