"""Decoding strategies: how a sequence's logits become tokens, and what a step computes ahead for it."""

from vinotap_service.engine.decoding.lookahead import LookaheadDecoding
from vinotap_service.engine.decoding.plain import Strategy
from vinotap_service.engine.decoding.speculation import SpeculativeDecoding

# A sequence gets the first that claims it.
STRATEGIES = (LookaheadDecoding, SpeculativeDecoding, Strategy)
