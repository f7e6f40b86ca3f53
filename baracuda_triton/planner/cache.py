"""Bounded caches of plans, and of whatever an API derives from them."""

from collections.abc import Hashable
from typing import Any, TypeVar

Value = TypeVar("Value")

_caches: list["PlanCache[Any]"] = []


class PlanCache(dict[Hashable, Value]):
    """A dictionary that drops every other entry when it is full, so that a long cycle of keys still finds some.

    A hit costs one `dict.get`, which warm calls depend on.
    """

    def __init__(self, capacity: int = 4096) -> None:
        self.capacity = capacity
        _caches.append(self)

    def keep(self, key: Hashable, value: Value) -> Value:
        for old in list(self)[::2] if len(self) >= self.capacity else ():
            self.pop(old, None)
        self[key] = value
        return value


def forget_plans() -> None:
    """Make every API select again, after tuning has changed the tables."""
    for cache in _caches:
        cache.clear()
