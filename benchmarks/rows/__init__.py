"""The rows of the benchmark. Each takes `Settings` and returns a `Table`; its docstring is its line in `--help`."""
