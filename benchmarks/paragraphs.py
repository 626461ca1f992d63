"""Real English paragraphs that every machine has: those of the language reference that Python ships for `help`."""

import random
from pydoc_data.topics import topics

_LEAST_WORDS = 12


def paragraphs(count: int) -> list[str]:
    """A seeded sample of the prose, without the code and the tables."""
    blocks = {block for name in topics for block in topics[name].split("\n\n") if block[:1].isupper()}
    prose = sorted(" ".join(words) for block in blocks if len(words := block.split()) >= _LEAST_WORDS)
    return random.Random(0).sample(prose, count)
