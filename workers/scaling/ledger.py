"""The memory budgets at one moment: what is free, and how to free more."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from workers.errors import Unavailable
from workers.logs import log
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
        return sum((each.at_least() for each in self._tenants if not each.on_demand), Counter())

    def why_never(self, tenant: Tenant) -> str:
        return room.why_never(self._least_need(tenant), self._budgets, self.pinned)

    def is_blocked(self, tenant: Tenant) -> bool:
        """Whether it waits for a call to a model that has no room yet."""
        return tenant.pool.spec.label in self._blocked

    def refuse_deadlocked_call(self) -> bool:
        """Fail the newest call that needs room which waiting callers hold. False if there is none."""
        needs = {
            each.pool.spec.label: self._least_need(each) for each in self._called if not self.why_never(each)
        }
        stuck = room.deadlocked(needs, self._callers, self._held_by_blocked, self._most) if needs else set()
        calls = [(job, each) for each in self._called if each.pool.spec.label in stuck for job in each.calls]
        if not calls:
            return False
        newest, tenant = max(calls, key=lambda call: call[0].arrived)
        label, held = tenant.pool.spec.label, sum(self._held_by_blocked.values(), self.pinned)
        why = room.why_never(needs[label], self._budgets, held, "wait for a call, or never sleep,")
        log.warning("Refusing a call from %s: %s", newest.request.callers[-1], why, extra={"model": label})
        for job in tenant.calls:
            if job.request.callers == newest.request.callers:
                job.fail(Unavailable(f"Model {label} cannot fit beside the models that call it: {why}"))
        return True

    def admit(self, tenant: Tenant, workers: int, waiting_since: float | None, *, evict: bool) -> bool | None:
        """True if it may have that many workers now, False once there is room, and None if none is made."""
        pool, size = tenant.pool, tenant.size
        own, more = tenant.devices, workers - pool.target
        devices = own + self._devices_for(tenant, size, more)
        need = dict(sizes.taken(size, devices, loading=more) - sizes.taken(size, own))
        if not pool.target:  # A guess, or a peak, may be more than there is. Then it gets all there is.
            most = Counter(self._most)
            if tenant in self._called:
                most = most - sum(self._held_by_blocked.values(), Counter()) | self._least_need(tenant)
            need = {name: min(amount, most[name]) for name, amount in need.items() if name in self._budgets}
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
        held += self._stuck_leaving
        return {name: budget - held[name] for name, budget in self._budgets.items()}

    @cached_property
    def _returning(self) -> Counter[str]:
        return sum((tenant.returning() for tenant in self._tenants), Counter[str]()) - self._stuck_leaving

    @cached_property
    def _called(self) -> list[Tenant]:
        """The models that have no room yet, and that other models wait for."""
        return [tenant for tenant in self._tenants if tenant.wants_workers and tenant.calls]

    @cached_property
    def _callers(self) -> dict[str, set[str]]:
        return {
            tenant.pool.spec.label: {caller for job in tenant.calls for caller in job.request.callers}
            for tenant in (self._tenants if self._called else ())
        }

    @cached_property
    def _blocked(self) -> set[str]:
        return room.blocked_by([tenant.pool.spec.label for tenant in self._called], self._callers)

    @cached_property
    def _held_by_blocked(self) -> dict[str, Counter[str]]:
        """What each blocked model cannot give up, apart from what is `pinned`."""
        return {
            each.pool.spec.label: each.returning(at_work=True)
            + (each.holds() - each.surplus() - (Counter() if each.on_demand else each.at_least()))
            for each in filter(self.is_blocked, self._tenants)
        }

    @cached_property
    def _stuck_leaving(self) -> Counter[str]:
        """Held by workers that were told to leave, and cannot until a call of theirs is answered."""
        blocked = filter(self.is_blocked, self._tenants)
        return sum((each.returning(at_work=True) for each in blocked), Counter())

    @cached_property
    def _most(self) -> dict[str, int]:
        return {name: budget - self.pinned[name] for name, budget in self._budgets.items()}

    @cached_property
    def _residents(self) -> dict[Tenant, room.Resident]:
        awake = (tenant for tenant in self._tenants if tenant.pool.target)
        return {tenant: tenant.as_resident(blocked=self.is_blocked(tenant)) for tenant in awake}

    def _least_need(self, tenant: Tenant) -> Counter[str]:
        """Only a size measured straight after a load can rule a model out, since that one cannot shrink."""
        size = tenant.pool.loaded_size or sizes.Size(own=sizes.PROCESS_BYTES)
        return sizes.taken(size, self._devices_for(tenant, size, tenant.least))

    def _devices_for(self, tenant: Tenant, size: sizes.Size, count: int) -> list[str]:
        usable = tenant.pool.builder.devices
        return room.choose_devices(size, count, usable, tenant.devices, self._free, self._most)

    def _offers(self, asking: Tenant | None, waiting_since: float | None) -> list[Offer]:
        others = [resident for tenant, resident in self._residents.items() if tenant is not asking]
        if asking and waiting_since is None and asking.only_low:
            others = [each for each in others if self._now - each.last_online >= room.QUIET_S]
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
            if resident.oldest_request == room.ONLY_LOW:
                reasons[Way.TAKE_TURNS] = f"{why}, and this model has only low-priority requests"
            tenant.pool.drop_background()
            self._resize(tenant, tenant.least if offer.way is Way.SHRINK else 0, reasons.get(offer.way, why))
            if tenant.pool.target:
                self._residents[tenant] = replace(resident, holds=tenant.holds(), surplus={})
            returning.update(freed := held - tenant.holds())
            for name in self._free:
                self._free[name] += freed[name]
