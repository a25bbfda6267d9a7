"""The bundled head's accept length by itself. Writes results/acceptance.json."""

import argparse
import dataclasses

from machine import save

from sgl_eagle3.bench.contenders import Lineup, started
from sgl_eagle3.bench.figures import accept_length
from sgl_eagle3.bench.turns import MAX_NEW_TOKENS, loops
from sgl_eagle3.check import Tree
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.prompts import read_prompts
from sgl_eagle3.servers.flags import tree_flags
from sgl_eagle3.servers.server import spawn_sglang, wait_until_ready

TREE = Tree(3, 4, 8)
HEAD_ALONE = ["--eagle3-lookup=off", "--eagle3-governor=off", "--cuda-graph-bs-decode=1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a file of chat prompts")
    conversations = read_prompts(parser.parse_args().prompts)
    lineup = Lineup.of(str(local_folder(TARGET)), str(HEAD), [*HEAD_ALONE, *tree_flags(TREE)])
    with started([lineup.ours], spawn_sglang) as [server]:
        wait_until_ready(server)
        answers = server.complete(list(map(server.tokenize, conversations)), MAX_NEW_TOKENS)
    kinds = {"all": answers, "without loops": [a for a in answers if not loops(a.token_ids)]}
    results = {
        kind: {"answers": len(some), "accept_length": round(accept_length(some), 3)}
        for kind, some in kinds.items()
    }
    save("acceptance", {"tree": dataclasses.asdict(lineup.tree), **results})
    print(results)


if __name__ == "__main__":
    main()
