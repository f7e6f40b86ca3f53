"""Bounded caches of plans, and of whatever a door derives from them."""

from collections.abc import Hashable
from typing import Any, TypeVar

Value = TypeVar("Value")

_CAPACITY = 4096
_caches: list["PlanCache[Any]"] = []


class PlanCache(dict[Hashable, Value]):
    """A dictionary that empties when it is full. A hit costs one `dict.get`, which warm calls depend on."""

    def __init__(self) -> None:
        _caches.append(self)

    def keep(self, key: Hashable, value: Value) -> Value:
        if len(self) >= _CAPACITY:
            self.clear()
        self[key] = value
        return value


def forget_plans() -> None:
    """Make every door select again, after tuning has changed the tables."""
    for cache in _caches:
        cache.clear()
