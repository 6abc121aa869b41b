"""The hash function behind job ids, dataset fingerprints, cache keys and seeds."""

import hashlib
import json


def compute_digest(*values: object) -> str:
    """Hash JSON-serializable `values` to 16 hex digits, identically on every machine."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
