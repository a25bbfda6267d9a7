"""Prints long prompts for the bundled head's training, as JSON lines.

Each is one of the files' prompts, under a system message that lists some of the others.
"""

import argparse
import json
import random

from sgl_eagle3.prompts import read_prompts
from sgl_eagle3.train.corpus import mix

ROWS = 32
FEWEST_LISTED, MOST_LISTED = 10, 60  # about 600 to 4,000 tokens
OPENING = "You are a helpful assistant. Other users have already had answers to these requests:"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="+", help="files of chat prompts")
    chats = mix(list(map(read_prompts, parser.parse_args().prompts)), seed=1)
    requests = (chat[-1]["content"] for chat in chats)
    rng = random.Random(0)
    for _ in range(ROWS):
        listed = [next(requests) for _ in range(rng.randint(FEWEST_LISTED, MOST_LISTED))]
        print(json.dumps({"system": "\n\n".join([OPENING, *listed]), "prompt": next(requests)}))


if __name__ == "__main__":
    main()
