"""Parses a reply's text as the service does."""

import itertools

from vinotap_service.chat.formats.calls import Place
from vinotap_service.chat.reply.parser import ReplyParser


def parse(syntax, pieces, finish="stop"):
    """("ANSWER", text), ("THOUGHT", text), (name, arguments), or ("CUT", arguments) for a call that has no end."""
    parser = ReplyParser(syntax)
    found = [one for piece in pieces for one in parser.push(piece)] + parser.push("", finish)
    merged = []
    for place, group in itertools.groupby(found, lambda piece: piece.place):
        text = ""
        for piece in group:
            text += piece.text
            if place is Place.CALL and not piece.partial:
                merged.append((piece.name, text))
                text = ""
        if place is not Place.CALL or piece.partial:
            merged.append(("CUT" if place is Place.CALL else place.name, text))
    return merged
