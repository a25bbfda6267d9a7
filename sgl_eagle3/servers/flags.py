"""Divides the user's launch flags between the plain server and the EAGLE3 server."""

import argparse
from collections.abc import Sequence

from sgl_eagle3.check import Tree
from sgl_eagle3.errors import UserError

SPECULATIVE_PREFIXES = ("--spec", "--eagle3-", "--enable-multi-layer-eagle")
_RESERVED = {
    "--model": "TARGET names the model",
    "--model-path": "TARGET names the model",
    "--speculative-draft-model": "HEAD names the head",
    "--speculative-draft-model-path": "HEAD names the head",
    "--host": "servers listen on loopback only",
    "--api-key": "servers listen on loopback only",
    "--port": "each server gets free ports",
    "--nccl-port": "each server gets free ports",
}


def revisions(launch_flags: Sequence[str]) -> tuple[str | None, str | None]:
    """The Hub revisions that the flags ask for: the target's and the head's."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--revision")
    parser.add_argument("--speculative-draft-model-revision")
    given, _ = parser.parse_known_args(launch_flags)
    return given.revision, given.speculative_draft_model_revision


def tree_flags(tree: Tree) -> list[str]:
    return [
        *("--speculative-num-steps", str(tree.steps)),
        *("--speculative-eagle-topk", str(tree.topk)),
        *("--speculative-num-draft-tokens", str(tree.draft_tokens)),
    ]


def target_flags(target: str, launch_flags: Sequence[str]) -> list[str]:
    """The flags of a server that does not speculate."""
    return server_flags(target, "", launch_flags)[0]


def server_flags(
    target: str, head: str, launch_flags: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The flags of the plain server, and those of the EAGLE3 server."""
    # An idle scheduler otherwise spins on a core that the other server needs.
    common = ["--model-path", target, "--sleep-on-idle"]
    speculative = ["--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", head]
    destination = common
    for word in launch_flags:
        if word.startswith("--"):  # any other word is a value, and follows its flag
            name = word.partition("=")[0]
            if name in _RESERVED:
                raise UserError(f"{name} cannot be used here: {_RESERVED[name]}", "leave it out")
            destination = speculative if name.startswith(SPECULATIVE_PREFIXES) else common
        destination.append(word)
    return common, common + speculative
