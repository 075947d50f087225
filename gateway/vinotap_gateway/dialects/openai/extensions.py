"""What the clients of other servers add to OpenAI's requests: vLLM's, llama.cpp's, Mistral's and OpenRouter's."""

from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, ModelWrapValidatorHandler, ValidationError, model_validator

from vinotap_gateway.core import hints
from vinotap_gateway.core.bodies import Body
from vinotap_gateway.core.fields import Cap, Effort

# Other names of our options. There, -1 means no limit, or a random seed.
_SYNONYMS = {
    "max_tokens": ("max_output_tokens", "max_new_tokens", "n_predict"),
    "repetition_penalty": ("repeat_penalty",),
    "repetition_window": ("repeat_last_n",),
    "seed": ("random_seed",),
    "stop": ("stop_sequences",),
    "thinking_budget": ("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"),
}
# Each field, with the values that ask for nothing. These would change what the reply must be, so they are refused.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "chat_template": ("",),
    "documents": ([],),
    "stop_regex": ("", []),
}
# A reply is still right without these, so they get a warning.
HINTS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a", "n_probs"), (0,)),
    **dict.fromkeys(("typical_p", "tfs_z", "length_penalty"), (1,)),
    **dict.fromkeys(("include_reasoning", "skip_special_tokens"), (True,)),
    **dict.fromkeys(("prompt_logprobs", "truncate_prompt_tokens", "cache_salt"), ()),
    **dict.fromkeys(("include_stop_str_in_output", "use_beam_search"), (False,)),
    "top_n_sigma": (0, -1),
    "priority": (0,),
    "options": ({},),
}


def with_our_names(data: Any) -> Any:
    """Where a request has both names, ours wins."""
    if not isinstance(data, dict):
        return data
    if data.get("thinking_budget") == -1:
        data = data | {"thinking_budget": None}
    if type(data.get("truncate")) is int and data["truncate"] > 1:  # TGI's is a number of tokens
        hints.pass_over("A number in truncate")
        data = data | {"truncate": False}
    found = {
        ours: data[theirs]
        for ours, synonyms in _SYNONYMS.items()
        for theirs in synonyms
        if data.get(ours) is None and data.get(theirs) is not None
        if data[theirs] != -1 or ours == "repetition_window"
    }
    return data | found


class Reasoning(Body):
    """A wish to think, as `reasoning`, `thinking` or `think`. It is a hint, as `reasoning_effort` is."""

    type: Literal["enabled", "adaptive", "disabled"] | None = None
    enabled: bool | None = None
    effort: Effort | None = None
    budget: Cap | None = Field(default=None, validation_alias=AliasChoices("budget_tokens", "max_tokens"))
    exclude: bool = False
    summary: Any = None

    @model_validator(mode="wrap")
    @classmethod
    def _leniently(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            return validate(
                data if isinstance(data, dict) else {"effort" if isinstance(data, str) else "enabled": data}
            )
        except ValidationError:
            hints.warn("The value of reasoning, thinking or think was not understood, and was passed over.")
            return validate({})

    def as_effort(self) -> Effort | None:
        for name in ("exclude", "summary"):
            if getattr(self, name):
                hints.pass_over(f"reasoning.{name}")
        if self.enabled is False or self.type == "disabled":
            return "none"
        return self.effort or ("medium" if self.enabled or self.type or self.budget else None)
