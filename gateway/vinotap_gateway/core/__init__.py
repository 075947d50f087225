"""What every dialect shares: access, bodies, limits, streams and errors. It imports no dialect."""
