"""The hash function behind every cache key."""

import hashlib
import json

REVISION = 1
"""Raise it when a change to the harness (judging, seeding, the preflight) could change every result.

A change to one defence or attack raises that one's `version` instead.
"""


def key_of(*parts: object) -> str:
    """A short hash of JSON values, which is the same on every machine. Stored results are found by such keys.

    `REVISION` is hashed too, so that raising it makes every stored result stale.
    """
    text = json.dumps([REVISION, parts], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]
