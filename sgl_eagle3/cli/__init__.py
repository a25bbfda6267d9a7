"""The `sgl-eagle3` command line.

Each command is a module or a class named in `main.COMMANDS`, with `add_arguments(parser)` and
`run(args) -> exit status`. The first line of its docstring is its help. Heavy imports belong
inside `run`. With `TAKES_LAUNCH_FLAGS = True`, unknown arguments arrive in `args.launch_flags`.
"""
