"""What decides how much a head learns from a token."""

from dataclasses import dataclass, replace

from sgl_eagle3.checkpoint import Plan

_TUNED_AT_WIDTH = 576


@dataclass(frozen=True)
class Recipe:
    steps: int = 3  # drafted in a row, each from the head's own last state
    epochs: int = 4
    learning_rate: float = 7e-3
    weight_decay: float = 0.1
    muon: bool = True  # for matrices; else AdamW
    silent_start: bool = True  # the layer starts out adding no noise to the residual stream
    copying_start: bool = True  # attending to a token raises its logit; see pointing.py
    pointing_loss: float = 0.5
    sharp_share: float = 0.5
    state_loss: float = 6.0
    later_step_weight: float = 0.6  # a step counts only when those before it were accepted
    # Each draft step costs as much as the first and teaches less, so the others join late.
    one_step_share: float = 0.6

    def for_head(self, plan: Plan, fine_tuning: bool) -> "Recipe":
        # Muon's update grows with the square root of a matrix's width.
        rate = self.learning_rate * min(1, _TUNED_AT_WIDTH / plan.hidden_size) ** 0.5
        if not fine_tuning:
            return replace(self, learning_rate=rate)
        # Another trainer's head need not point or give the target's states, and has much to lose.
        return replace(
            self,
            learning_rate=rate / 10,
            state_loss=0,
            pointing_loss=0,
            one_step_share=0,
            weight_decay=0,
        )

    def for_traffic(self, plan: Plan) -> "Recipe":
        """`learn` judges the result before anything serves it, so it can afford larger steps."""
        careful = self.for_head(plan, fine_tuning=True)
        return replace(careful, learning_rate=3 * careful.learning_rate)

    def steps_at(self, done: float) -> int:
        """One at first, then all: the longer the chain, the shorter its share of the run."""
        if not self.one_step_share:
            return self.steps
        if done < self.one_step_share:
            return 1
        late = (done - self.one_step_share) / (1 - self.one_step_share)
        return min(self.steps, 2 + int(late**2 * (self.steps - 1)))


def batch_tokens(answer_tokens: float) -> int:
    """Grows with the data, so that little data still gives many updates."""
    return int(2 * answer_tokens**0.5)
