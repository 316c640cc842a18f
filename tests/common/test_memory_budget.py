import asyncio

import pytest

from jev_gguf.common.memory_budget import MemoryBudget, Reservation
from jev_gguf.errors import OverloadedError


def test_budget_keeps_capacity_for_small_reservations():
    budget = MemoryBudget(100)
    for _ in range(4):
        budget.reserve(Reservation(), 20)
    with pytest.raises(OverloadedError):
        budget.reserve(Reservation(), 20)
    budget.reserve(Reservation(), 10)
    assert budget.used == 90


def test_budget_does_not_starve_oversized_reservation():
    async def count_overtaking_reservations():
        budget, current = MemoryBudget(100), Reservation()
        await budget.wait_and_reserve(current, 10)
        oversized = asyncio.ensure_future(budget.wait_and_reserve(Reservation(), 1000))
        for overtake_count in range(50):  # the budget never empties unless the small reservations are blocked
            next_reservation = Reservation()
            waiting = asyncio.ensure_future(budget.wait_and_reserve(next_reservation, 10))
            await asyncio.sleep(0)
            budget.release(current)
            await waiting
            if oversized.done():
                return overtake_count
            current = next_reservation
        return None

    assert asyncio.run(count_overtaking_reservations()) == 11
