import hashlib
import json

# Raise this when a change to the harness (judging, seeding, the preflight) could change every result.
# A change to one defence or attack raises that one's `version` instead.
REVISION = 1


def key_of(*parts: object) -> str:
    """A short, stable hash of JSON values."""
    return hashlib.sha256(json.dumps([REVISION, parts], sort_keys=True).encode()).hexdigest()[:24]
