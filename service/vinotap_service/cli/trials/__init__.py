"""What `vinotap check` asks of a model. Each task's module has `trials`, and `speed` for a line about that."""

from collections.abc import Awaitable, Callable

from vinotap_service.host.service import Service

# Whether the model passed, and a line that says what it answered.
Trial = Callable[[Service], Awaitable[tuple[bool, str]]]
Trials = dict[str, Trial | None]  # None where the model lacks the ability
