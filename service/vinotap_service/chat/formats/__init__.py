"""How each family of models marks thoughts and tool calls in its text."""
