"""`saved_gradients.py FILE train ...` trains, and saves the gradients of the second update.

At the first, most are zero: the layer starts out silent.
"""

import itertools
import sys

from safetensors.torch import save_file

from sgl_eagle3.cli.main import main
from sgl_eagle3.train import fit


def saving(path):
    update, numbers = fit.Learner.update, itertools.count(1)

    def save_and_update(learner, rate):
        if next(numbers) == 2 and learner.ranks.rank == 0:
            save_file({name: w.grad for name, w in learner.student.named_parameters()}, path)
        update(learner, rate)

    return save_and_update


def one_text_a_pass(samples):
    return ([sample] for sample in samples)


if __name__ == "__main__":
    fit.Learner.update, fit.passes = saving(sys.argv[1]), one_text_a_pass
    sys.exit(main(sys.argv[2:]))
