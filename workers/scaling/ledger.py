"""The memory budgets at one moment: what is free, and how to free more."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from workers.policies import room, sizes
from workers.policies.room import Offer, Way
from workers.policies.sizes import Amounts
from workers.scaling.tenant import Tenant

Resize = Callable[[Tenant, int, str], None]  # Gives a pool this target, for this reason.


class Ledger:
    """Make a new one for each round. Those who ask earlier in a round have the first claim."""

    def __init__(self, budgets: Amounts, tenants: Sequence[Tenant], resize: Resize, now: float) -> None:
        self._budgets, self._tenants, self._resize, self._now = budgets, tenants, resize, now

    @cached_property
    def pinned(self) -> Counter[str]:
        return sum((each.at_least() for each in self._tenants if not each.pool.may_sleep), Counter())

    def why_never(self, tenant: Tenant) -> str:
        """Only a size measured straight after a load can rule a model out, since that one cannot shrink."""
        size = tenant.pool.loaded_size or sizes.Size(own=sizes.PROCESS_BYTES)
        devices = self._devices_for(tenant, size, tenant.pool.least)
        return room.why_never(sizes.taken(size, devices), self._budgets, self.pinned)

    def admit(self, tenant: Tenant, workers: int, waiting_since: float | None, *, evict: bool) -> bool | None:
        """True if it may have that many workers now, False once there is room, and None if none is made."""
        pool, size = tenant.pool, tenant.size
        own, more = tenant.devices, workers - pool.target
        devices = own + self._devices_for(tenant, size, more)
        need = dict(sizes.taken(size, devices, loading=more) - sizes.taken(size, own))
        if not pool.target:  # A guess, or a peak, may be more than there is. Then it gets all there is.
            need = {name: min(amount, self._most.get(name, amount)) for name, amount in need.items()}
        offered = self._offers(tenant, waiting_since) if evict and room.lacking(need, self._free) else []
        chosen = room.choose(need, self._free, offered)
        if room.lacking(need, self._free, chosen):
            return None
        fits = not room.lacking(
            need, {name: left - self._returning[name] for name, left in self._free.items()}
        )
        if fits and tenant.on_cuda and self._budgets.keys() - {sizes.MEMORY}:
            pool.builder.planned = devices
        if all(offer.way is not Way.LATER for offer in chosen):
            self._take(chosen, f"{pool.spec.label} needs the room")
        for name in self._free:
            self._free[name] -= need.get(name, 0)
        return fits

    def trim(self) -> bool:
        """Put idle models to sleep while a budget is exceeded. False if that was not enough."""
        nothing = dict.fromkeys(self._budgets, 0)
        if room.lacking(nothing, self._free):
            self._take(
                room.choose(nothing, self._free, self._offers(None, None)), "a memory budget is exceeded"
            )
        return not room.lacking(nothing, self._free)

    @cached_property
    def _free(self) -> dict[str, int]:
        held = sum((tenant.holds() for tenant in self._tenants), Counter[str]())
        return {name: budget - held[name] for name, budget in self._budgets.items()}

    @cached_property
    def _returning(self) -> Counter[str]:
        return sum((tenant.returning() for tenant in self._tenants), Counter())

    @cached_property
    def _most(self) -> dict[str, int]:
        return {name: budget - self.pinned[name] for name, budget in self._budgets.items()}

    @cached_property
    def _residents(self) -> dict[Tenant, room.Resident]:
        return {tenant: tenant.as_resident() for tenant in self._tenants if tenant.pool.target}

    def _devices_for(self, tenant: Tenant, size: sizes.Size, count: int) -> list[str]:
        usable = tenant.pool.builder.devices
        return room.choose_devices(size, count, usable, tenant.devices, self._free, self._most)

    def _offers(self, asking: Tenant | None, waiting_since: float | None) -> list[Offer]:
        others = [resident for tenant, resident in self._residents.items() if tenant is not asking]
        return room.offers(others, waiting_since, self._now)

    def _take(self, chosen: Sequence[Offer], why: str) -> None:
        returning = self._returning  # Counted before the targets change.
        by_name = {resident.name: tenant for tenant, resident in self._residents.items()}
        for offer in chosen:
            tenant = by_name[offer.name]
            held, resident = tenant.holds(), self._residents.pop(tenant)
            reasons = {
                Way.SLEEP: f"{why}, and this model was the least recently used",
                Way.TAKE_TURNS: f"{why}, and has waited longer than any request for this model",
            }
            self._resize(
                tenant, tenant.pool.least if offer.way is Way.SHRINK else 0, reasons.get(offer.way, why)
            )
            if tenant.pool.target:
                self._residents[tenant] = replace(resident, holds=tenant.holds(), surplus={})
            returning.update(freed := held - tenant.holds())
            for name in self._free:
                self._free[name] += freed[name]
