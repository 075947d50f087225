"""The `vinotap` command. Each subcommand imports what it needs, so that no process loads more than that."""
