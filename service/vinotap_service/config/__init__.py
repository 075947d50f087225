"""One schema of settings and limits, and the sources that fill it: flags, variables and a TOML file."""
