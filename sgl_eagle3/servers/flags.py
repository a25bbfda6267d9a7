"""Divides the user's launch flags between the plain server and the EAGLE3 server."""

from collections.abc import Sequence
from pathlib import Path

from sgl_eagle3.check import Tree
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.errors import UserError
from sgl_eagle3.findings import Findings
from sgl_eagle3.launch.flags import as_words, parse_launch_flags, take_config
from sgl_eagle3.launch.options import VERSIONS, find_flag, options_of

SPECULATIVE_PREFIXES = ("--spec", "--eagle3-", "--enable-multi-layer-eagle")
_SHAPE_FLAGS = (
    "--speculative-num-steps",
    "--speculative-eagle-topk",
    "--speculative-num-draft-tokens",
    "--speculative-adaptive",
)
_RESERVED = {
    "--model-path": "TARGET names the model",
    "--speculative-draft-model-path": "HEAD names the head",
    "--host": "servers listen on loopback only",
    "--api-key": "servers listen on loopback only",
    "--port": "each server gets free ports",
    "--nccl-port": "each server gets free ports",
}


def local_target(name: str, launch_flags: Sequence[str]) -> Path:
    """The folder that a server with these flags would read."""
    launch = parse_launch_flags(launch_flags)
    return local_folder(name, launch.revision, launch.download_dir)


def local_head(name: str, launch_flags: Sequence[str]) -> Path:
    launch = parse_launch_flags(launch_flags)
    return local_folder(name, launch.speculative_draft_model_revision, launch.download_dir)


def flag_values(launch_flags: Sequence[str]) -> dict[str, list[str]]:
    """By each flag's full name. As in SGLang, the last wins, and the line wins over --config."""
    settings, words = take_config(launch_flags)
    options = options_of([*as_words(settings, VERSIONS[0], Findings()), *words])
    found = ((option, find_flag(option.name) if option.name else None) for option in options)
    return {flag.name if flag else option.label: option.values for option, flag in found}


def tree_flags(tree: Tree) -> list[str]:
    return [
        *("--speculative-num-steps", str(tree.steps)),
        *("--speculative-eagle-topk", str(tree.topk)),
        *("--speculative-num-draft-tokens", str(tree.draft_tokens)),
    ]


def without_shape(flags: Sequence[str]) -> list[str]:
    kept, is_shape = [], False
    for word in flags:
        if word.startswith("--"):
            flag = find_flag(word.partition("=")[0])
            is_shape = flag is not None and flag.name in _SHAPE_FLAGS
        if not is_shape:
            kept.append(word)
    return kept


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
            if (flag := find_flag(name)) and (why := _RESERVED.get(flag.name)):
                raise UserError(f"{name} cannot be used here: {why}", "leave it out")
            destination = speculative if name.startswith(SPECULATIVE_PREFIXES) else common
        destination.append(word)
    return common, common + speculative
