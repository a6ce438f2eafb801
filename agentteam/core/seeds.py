"""Seeded random choices. Each is a hash of the seed and its purpose, so concurrency and resuming can't change it."""

import hashlib
import json
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def shuffled(items: Iterable[T], seed: int, purpose: str, *address: object) -> list[T]:
    ranked = sorted(enumerate(items), key=lambda pair: digest(seed, purpose, *address, pair[0]))
    return [item for _, item in ranked]
