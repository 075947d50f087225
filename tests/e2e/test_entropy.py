from tests.support.api import user
from tests.support.models import TEXT_MODEL

STORY = [user("Write a story about the sea.")]


def test_the_second_model_is_the_default_rule_and_a_seed_repeats_it(text):
    name = text.server.client.models()[1].id
    options = {"temperature": 1, "seed": 3, "max_tokens": 32}
    entropic = text.ask(STORY, future_entropy={}, **options).text
    assert name == f"{TEXT_MODEL}:entropy"
    assert entropic == text.ask(STORY, stream=True, model=name, **options).text != text.ask(STORY, **options).text
    assert (
        text.ask(STORY, future_entropy={}, stop=entropic[20:26], **options).text
        == entropic.partition(entropic[20:26])[0]
    )
