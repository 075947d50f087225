"""Messages, templates, tokens and grammars, and the parser of a reply."""
