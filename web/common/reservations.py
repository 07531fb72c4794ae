"""Shares of a `Quota` that a request holds until its response is sent."""

from starlette.types import Scope

from domain.quota import Quota

RESERVATIONS_KEY = "fiscalflow.reservations"
TENANT_KEY = "fiscalflow.tenant"


def try_reserve(scope: Scope, quota: Quota, amount: int = 1) -> bool:
    """Reserve `amount` for the request's tenant. Requests without a tenant share one key."""
    keys = (scope.get(TENANT_KEY),)
    if is_reserved := quota.try_acquire(keys, amount):
        scope[RESERVATIONS_KEY].append((quota, keys, amount))
    return is_reserved
