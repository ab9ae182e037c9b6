"""The command line: one module a command, whose docstring opens its --help."""
