"""The subcommands. The signature and docstring of each `run_<command>` function define its options."""
