"""One module for each subcommand. Each has `configure(parser)`, and `run(args)` for its status."""
