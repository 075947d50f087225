"""Other forms of a model that share its KV cache, such as a lower rank."""
