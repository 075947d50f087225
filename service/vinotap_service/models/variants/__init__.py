"""Other forms of a model that share its KV cache, such as a lower rank."""

FULL_RANK = 16  # of the base model


def variant_of(rank: int) -> str:
    """The name by which the engine knows a rank."""
    return "" if rank == FULL_RANK else f"rank{rank}"
