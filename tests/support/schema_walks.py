"""Random answers that a grammar allows, with a real tokenizer and no model, and a judge for them."""

import json
import re
from decimal import Decimal
from fractions import Fraction

import jsonschema
import numpy as np
import referencing

from tests.support.tokenizers import byte_level
from vinotap_service.chat.grammar import GrammarCompiler, OutputFormat
from vinotap_service.chat.tokenizer import Tokenizer
from vinotap_service.chat.vocabulary import Vocabulary
from vinotap_service.engine.guide import Guide
from vinotap_service.engine.unique_items import UniqueItems

END = 2


class Walker:
    def __init__(self):
        backend = byte_level()
        self.vocabulary = Vocabulary(backend, backend.get_vocab_size())
        self.tokenizer = Tokenizer(backend)
        pieces = self.vocabulary.token_bytes
        self.compiler = GrammarCompiler(self.tokenizer, pieces, frozenset({END}), 64)
        self._short = np.array([token for token, text in enumerate(pieces) if re.fullmatch(rb"[!-~]", text)])
        self._closers = np.array([END] + [pieces.index(text) for text in (b'"', b"]", b"}", b",")])
        self._zeros = np.zeros(len(pieces), np.float32)

    def grammar(self, schema):
        return self.compiler.write(OutputFormat("json_schema", json.dumps(schema)), None)

    def guide(self, grammar):
        pieces = self.vocabulary.token_bytes
        unique = UniqueItems.noted_in(grammar, pieces)
        return Guide(self.compiler.matcher(grammar), None, pieces, frozenset({END}), unique)

    def walk(self, guide, random, limit=1000):
        """The text of one answer, or None if it did not end. Closing marks get likelier as it grows."""
        guide, tokens = guide.fork(), []
        while len(tokens) < limit:
            token = guide.forced()
            masked = guide.mask(self._zeros) if token is None else None
            while token is None or (masked is not None and guide.strikes([token], masked)):
                token = self._draw(masked, random, haste=min(0.25 + len(tokens) / 150, 0.8))
            if token == END:
                return b"".join(self.vocabulary[token] for token in tokens).decode()
            guide.accept(token)
            tokens.append(token)
        return None

    def allows(self, grammar, text):
        """Whether a model could write this text, byte by byte."""
        guide, pieces = self.guide(grammar).fork(), self.vocabulary.token_bytes
        matcher = self.compiler.matcher(grammar).deep_copy()
        tokens = [pieces.index(bytes([byte])) for byte in text.encode()]
        if matcher.try_consume_tokens(tokens) < len(tokens) or not matcher.is_accepting():
            return False
        for token in tokens:
            if guide.strikes([token], self._zeros.copy()):
                return False
            guide.accept(token)
        return True

    def _draw(self, masked, random, haste):
        pools = [self._closers[:-1]] if random.random() < 2 * haste - 1 else []  # without the comma
        pools += [self._closers] if random.random() < haste else []
        pools += [self._short] if random.random() < 0.7 else []
        for pool in pools:
            if len(allowed := pool[masked[pool] == 0]):
                return int(random.choice(allowed))
        return int(random.choice(np.flatnonzero(masked == 0)))


def faults(schema, text):
    """What `jsonschema` finds wrong with an answer, under the schema's own draft. It fetches no reference."""
    validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    errors = validator(schema, registry=referencing.Registry()).iter_errors(json.loads(text))
    return [f"{error.json_path}: {error.message[:200]}" for error in errors if not _is_rounding(error)]


def _is_rounding(error):
    """`jsonschema` divides floats, and so finds that 0.07 is no multiple of 0.01."""
    if error.validator != "multipleOf":
        return False
    return not Fraction(Decimal(str(error.instance))) % Fraction(Decimal(str(error.validator_value)))
