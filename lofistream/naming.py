"""Names and seeds made from content."""

import hashlib
import json


def digest(*parts: object) -> str:
    """Sixteen hex digits that change when any of the JSON values `parts` does."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def split_seed(seed: int, *stream: str | int) -> int:
    """The seed of an independent stream, such as ("lift", 2)."""
    return int(digest(seed, *stream), 16) >> 1
