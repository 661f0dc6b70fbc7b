"""The `loopwise` command. Each subcommand is a thin layer over the public functions."""
