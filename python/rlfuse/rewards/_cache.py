"""A bounded store of rewards, which forgets by a policy and by age."""

import hashlib
import io
import math
import pickle
import random
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from rlfuse.rewards._custom import Arguments

_Value = TypeVar("_Value")


def cache_key(arguments: Arguments) -> bytes | None:
    """A digest of all that a function is given, or None where that can't be told."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.fast = True  # or the bytes would depend on which equal strings are one object
    try:
        pickler.dump(arguments)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError):
        return None
    return hashlib.sha256(file.getbuffer()).digest()


class Cache(Generic[_Value]):
    """Safe to use from several threads. cachetools has a time to live only together with LRU."""

    def __init__(
        self,
        policy: str,
        size: int,
        ttl: float | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._entries = _store(policy, size)
        self._size, self._ttl, self._clock = size, ttl or math.inf, clock
        self._deadlines: OrderedDict[bytes, tuple[float, _Value]] = OrderedDict()  # soonest first
        self._lock = threading.Lock()

    def __len__(self) -> int:
        with self._lock:
            self._expire()
            return len(self._entries)

    def items(self) -> list[tuple[bytes, _Value]]:
        """Oldest first. This counts as no use of them."""
        with self._lock:
            self._expire()
            return [(key, x) for key, (_, x) in self._deadlines.items() if key in self._entries]

    def get(self, key: bytes) -> _Value | None:
        with self._lock:
            self._expire()
            value: _Value | None = self._entries.get(key)
            return value

    def put(self, key: bytes, value: _Value) -> None:
        with self._lock:
            self._expire()
            if key in self._entries:
                return
            self._entries[key] = value
            self._deadlines.pop(key, None)
            self._deadlines[key] = self._clock() + self._ttl, value
            if len(self._deadlines) > 2 * self._size:  # forget those of evicted entries
                kept = (item for item in self._deadlines.items() if item[0] in self._entries)
                self._deadlines = OrderedDict(kept)

    def _expire(self) -> None:
        now = self._clock()
        while self._deadlines and next(iter(self._deadlines.values()))[0] <= now:
            self._entries.pop(self._deadlines.popitem(last=False)[0], None)


def _store(policy: str, size: int) -> Any:
    if policy == "adaptive":
        return _Adaptive(size)
    try:
        import cachetools
    except ImportError as error:
        raise ImportError("reward.cache needs cachetools: install rlfuse[train]") from error
    if policy == "random":
        return cachetools.RRCache(size, choice=random.Random(0).choice)
    kinds = {"lru": cachetools.LRUCache, "lfu": cachetools.LFUCache, "fifo": cachetools.FIFOCache}
    return kinds[policy](size)


class _Adaptive:
    """Megiddo and Modha's adaptive replacement cache (ARC).

    Entries seen once and entries seen again are two LRU lists. The keys lately evicted from each
    are remembered, and a miss on one of them moves room to the list that lost it.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._target = 0.0  # the room for `_once`
        self._once: OrderedDict[bytes, Any] = OrderedDict()
        self._again: OrderedDict[bytes, Any] = OrderedDict()
        self._lost_once: OrderedDict[bytes, None] = OrderedDict()
        self._lost_again: OrderedDict[bytes, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._once) + len(self._again)

    def __contains__(self, key: bytes) -> bool:
        return key in self._once or key in self._again

    def get(self, key: bytes) -> Any:
        if (value := self.pop(key, None)) is not None:
            self._again[key] = value
        return value

    def pop(self, key: bytes, default: None) -> Any:
        return self._once.pop(key) if key in self._once else self._again.pop(key, default)

    def __setitem__(self, key: bytes, value: Any) -> None:
        """`key` must be absent."""
        once, again = len(self._lost_once), len(self._lost_again)
        home = self._again
        if key in self._lost_once:
            self._target = min(self._target + max(again / once, 1), self._size)
            del self._lost_once[key]
        elif key in self._lost_again:
            self._target = max(self._target - max(once / again, 1), 0)
            del self._lost_again[key]
        else:
            home = self._once
        if len(self) == self._size:
            self._evict()
        home[key] = value
        if len(self._once) + len(self._lost_once) > self._size:
            self._lost_once.popitem(last=False)
        if len(self._lost_once) + len(self._lost_again) > self._size:
            (self._lost_again or self._lost_once).popitem(last=False)

    def _evict(self) -> None:
        if len(self._once) > self._target or not self._again:
            self._lost_once[self._once.popitem(last=False)[0]] = None
        else:
            self._lost_again[self._again.popitem(last=False)[0]] = None
