"""The signatures of thinking blocks, without which clients drop a thought from the history.

A signature proves nothing here. It only carries a thought that the caller asked not to be shown.
"""

import base64

_PREFIX = "vinotap:"


def sign(hidden_thought: str) -> str:
    return _PREFIX + base64.b64encode(hidden_thought.encode()).decode()


def hidden_thought(signature: str) -> str:
    """Empty for another server's signature, or a damaged one."""
    try:
        return base64.b64decode(signature[len(_PREFIX) :]).decode() if signature.startswith(_PREFIX) else ""
    except ValueError:
        return ""
