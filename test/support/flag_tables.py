"""Writes the flag table of the installed SGLang: `python test/support/flag_tables.py`."""

import argparse
import re

from sgl_eagle3.launch.options import ALGORITHM, BACKEND_FLAGS, TABLES
from sgl_eagle3_srt.base.flags import add_flags
from sgl_eagle3_srt.cpu.activation import NAME


def real_parser():
    from sglang.srt.server_args import ServerArgs

    # Our flags are there already if this process has loaded the plugin.
    parser = argparse.ArgumentParser(conflict_handler="resolve")
    add_flags(ServerArgs.add_cli_args, parser)
    return parser


def installed_version():
    import sglang

    return sglang.__version__


def table_text(parser):
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
    from sglang.srt.speculative.spec_registry import _RESERVED_ALIASES
    from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger

    # SGLang judges the algorithm and the draft's backend only after parsing.
    backends = {*parser._option_string_actions[BACKEND_FLAGS[0]].choices, NAME}
    choices = dict.fromkeys(BACKEND_FLAGS, backends)
    choices[ALGORITHM] = {*SpeculativeAlgorithm.__members__, *_RESERVED_ALIASES}
    not_in_files = ConfigArgumentMerger(parser).unsupported_actions.values()
    rows = []
    for action in parser._actions:
        names = action.option_strings
        if message := getattr(action, "error_message", None):
            advice = message.partition(";")[2].partition("instead")[0]
            rest = ["removed", *re.findall(r"--[\w-]+", advice)]
        else:
            values = choices.get(names[0], action.choices or ())
            nargs = "1" if action.nargs is None else str(action.nargs)
            rest = [nargs + "!" * (action in not_in_files), *sorted(map(str, values))]
        rows.append(" ".join([",".join(names), *rest]) + "\n")
    return "".join(sorted(rows))


if __name__ == "__main__":
    (TABLES / f"{installed_version()}.txt").write_text(table_text(real_parser()))
