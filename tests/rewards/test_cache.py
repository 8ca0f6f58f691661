import random

import pytest

from rlfuse.rewards._cache import Cache

POLICIES = ["lru", "lfu", "fifo", "random", "adaptive"]


def hits(cache, keys):
    count = 0
    for key in keys:
        if cache.get(key) is None:
            cache.put(key, key)
        else:
            count += 1
    return count


@pytest.mark.parametrize(("policy", "evicted"), [("fifo", "a"), ("lru", "b"), ("lfu", "c")])
def test_each_policy_evicts_its_own_victim(policy, evicted):
    cache = Cache(policy, 3)
    hits(cache, "abbbcaad")
    assert [key for key in "abcd" if cache.get(key) is None] == [evicted]


def test_random_eviction_keeps_some_of_a_cycle_that_defeats_lru():
    cycle = "abcde" * 20
    assert hits(Cache("lru", 4), cycle) == 0 < hits(Cache("random", 4), cycle)


def test_adaptive_survives_a_scan_like_lfu_and_follows_a_change_like_lru():
    scan = [*"abab", *range(20), *"ab"]
    assert hits(Cache("adaptive", 4), scan) == 4 > hits(Cache("lru", 4), scan)
    change = "abcd" * 5 + "xyz" * 10
    assert hits(Cache("adaptive", 4), change) >= 16 + 20 > hits(Cache("lfu", 4), change)


@pytest.mark.parametrize("policy", POLICIES)
def test_entries_are_right_fresh_and_bounded(policy):
    rng, now, stored = random.Random(0), 0, {}
    cache = Cache(policy, 5, ttl=30, clock=lambda: now)
    found = 0
    for now in range(3000):
        key = min(rng.randrange(16), rng.randrange(16))
        if (value := cache.get(key)) is None:
            stored[key] = (key, now)
            cache.put(key, stored[key])
        else:
            found += 1
            assert value == stored[key]
            assert now - value[1] < 30
        assert sum(key in cache._entries for key in stored) <= 5
        assert len(cache._deadlines) <= 10
    assert found > 600


@pytest.mark.parametrize("policy", POLICIES)
def test_an_entry_lives_for_its_ttl_however_often_it_is_read(policy):
    now = 0
    cache = Cache(policy, 2, ttl=10, clock=lambda: now)
    cache.put("a", 1)
    now = 9
    assert cache.get("a") == 1
    now = 10
    assert cache.get("a") is None
