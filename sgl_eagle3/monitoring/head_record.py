"""How one head has done since it began to serve."""

from collections import OrderedDict

from sgl_eagle3.monitoring.watch import HeadWatch

_MOST_REQUESTS = 1024


class HeadRecord:
    def __init__(self) -> None:
        self.watch = HeadWatch()
        self.steps = self.guesses = self.hits = 0
        self.tallies: OrderedDict[str, list[int]] = OrderedDict()  # of the latest requests

    def observe(self, request: str, rounds: int, is_right: bool) -> None:
        """The request has had `rounds` so far."""
        self.watch.observe(is_right)
        if rounds > self.steps:  # the head before this one wrote its keys and values
            return
        self.guesses += 1
        self.hits += is_right
        tally = self.tallies.setdefault(request, [0, 0])
        tally[0] += 1
        tally[1] += is_right
        if len(self.tallies) > _MOST_REQUESTS:
            self.tallies.popitem(last=False)
