"""llama.cpp's greedy decoding, with no server, tokenizer or text in the way: run_llama_cpp.py MODEL [DRAFT]."""

import os
import sys
from pathlib import Path

from contexts import Context, instructions, load
from wire import serve

GUESSES = 3  # the default of llama.cpp's own speculative decoding

model, *draft_model = map(load, sys.argv[1:])
lone, batched = Context(model, 1, 1024), Context(model, 16, 256)
# Flash attention, the default, is level on short contexts, and decodes several times slower on long ones.
long = Context(model, 1, 4352, flash_attention=False)
drafter = Context(*draft_model, 1, 1024) if draft_model else None


def decode(context, sequences):
    logits = context.run(sequences)
    for sequence, token in zip(sequences, logits.argmax(1).tolist(), strict=True):
        sequence.append(token)


def speculate(sequence, room):
    """Checks the draft model's guesses in one step, and keeps those before the first miss, and one token more."""
    guesses = []
    for _ in range(min(GUESSES, room - 1)):
        guesses.append(int(drafter.run([sequence + guesses]).argmax()))
    picks = lone.run([sequence + guesses], len(guesses) + 1).argmax(1).tolist()
    sequence += picks[: len(os.path.commonprefix([guesses, picks])) + 1]  # noqa: RUF071


def generate(prompts, new_tokens, on_token, draft=False, kv_file=None):
    """`kv_file` keeps the KV cache of a long prompt from one run to the next."""
    context = batched if len(prompts) > 1 else long if len(prompts[0]) + new_tokens > 1024 else lone
    if saved := kv_file and Path(kv_file).exists():
        context.restore(kv_file)
    sequences = [list(prompt) for prompt in prompts]
    decode(context, sequences)
    if kv_file and not saved:
        context.save(kv_file)
    on_token()
    while room := len(prompts[0]) + new_tokens - len(sequences[0]):
        if draft:
            speculate(*sequences, room)
        else:
            decode(context, sequences)
    return [sequence[len(prompt) :] for sequence, prompt in zip(sequences, prompts, strict=True)]


if __name__ == "__main__":
    serve(generate, instructions())
