"""What the fused loss must equal."""

from sgl_eagle3.train.loss import SHARP_POWER


def plain_loss(output, final, weights, objective):
    """The weighted sum over tokens, for the head's outputs and the target's final states."""
    teacher = final @ objective.target_rows.T
    wanted = teacher.softmax(-1).lerp((teacher * SHARP_POWER).softmax(-1), objective.sharp_share)
    losses = -(wanted * (output @ objective.lm_head.T).log_softmax(-1)).sum(-1)
    if objective.state_weights is not None:
        losses = losses + ((output - final).square() * objective.state_weights).sum(-1)
    return (losses * weights).sum()
