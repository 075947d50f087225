"""Real text as token ids, so that every contender reads the same."""

from functools import cache

from tests.support.models import PROSE, checkpoint

# A round asks one of each kind, since a draft model guesses code better than prose. All have long answers.
_EXPLANATIONS = (
    "Why is the sky blue during the day and red at sunset?",
    "Explain how vaccines train the immune system.",
    "What were the main causes of the French Revolution?",
    "How does a central bank try to control inflation?",
    "Describe how mountains form and wear away.",
)
_WRITING_AND_ADVICE = (
    "Write a short story about a lighthouse keeper who finds a letter.",
    "I have three days in Rome. Plan my trip.",
    "Write an email that asks my landlord to repair the heating.",
    "How should I prepare for my first job interview?",
    "Give me a recipe for a vegetable soup.",
)
_CODE_AND_ARITHMETIC = (
    "Write a Python function that merges two sorted lists, and explain it.",
    "A train covers 180 km in 2.5 hours. How long does it take for 450 km? Work step by step.",
    "Write a JavaScript function that counts how often each word occurs in a text, and explain it.",
    "Solve 3x + 7 = 5x - 11 step by step, and check the result.",
    "Write an SQL query for the five customers who spent the most, and explain it.",
)


@cache
def _tokenizer(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(checkpoint(model))


def questions(model, index):
    """Those of one round, in the model's chat template."""
    asked = (kind[index % len(kind)] for kind in (_EXPLANATIONS, _WRITING_AND_ADVICE, _CODE_AND_ARITHMETIC))
    chats = [[{"role": "user", "content": question}] for question in asked]
    return _tokenizer(model).apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def prose(model, length):
    tokens = _tokenizer(model).encode(PROSE, max_length=length, truncation=True)
    assert len(tokens) == length
    return tokens
