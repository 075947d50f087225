"""Decides whether a request gets a place: by its tenant's limits, and by how full the service is."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from vinotap_service.errors import Reason, RequestError
from vinotap_service.tasks.accounts import Account, Accounts

# Called when the running call's request gets a place.
ON_ADMISSION: ContextVar[Callable[[], object] | None] = ContextVar("on_admission", default=None)


@contextmanager
def place(accounts: Accounts, tenant: str, admitted: int, limit: int, again: bool = False) -> Iterator[None]:
    """`admitted` is the number of requests that hold one of the `limit` places.

    A request that comes `again`, for its next model, is not counted anew, nor refused for the tokens that it has spent.
    """
    account = accounts[tenant]
    if refusal := _over_quota(account, again) or _overloaded(account, accounts, admitted, limit):
        account.refusals[refusal.reason.name.lower()] += 1
        raise refusal
    if notify := ON_ADMISSION.get():
        notify()
    account.requests += not again
    account.active += 1
    try:
        yield
    finally:
        account.active -= 1


def _over_quota(account: Account, again: bool) -> RequestError | None:
    quota = account.quota
    if not again and (seconds := math.ceil(account.wait_seconds)):
        message = f"This tenant has used its {quota.tokens_per_minute} tokens a minute. Try again in {seconds} s."
        return RequestError(Reason.RATE_LIMITED, message, retry_seconds=seconds)
    if quota.requests and account.active >= quota.requests:
        message = f"This tenant has {account.active} requests under way, and its limit is {quota.requests}. Try again."
        return RequestError(Reason.RATE_LIMITED, message)
    return None


def _overloaded(account: Account, accounts: Accounts, admitted: int, limit: int) -> RequestError | None:
    """A full service still admits a tenant that holds less than an equal share, so that no other can shut it out.

    Those with more get no new place meanwhile, so the total falls back to the limit as their requests end.
    """
    if admitted < limit:
        return None
    tenants = accounts.active_tenants + (not account.active)
    if tenants > 1 and account.active < math.ceil(limit / tenants) and admitted < 2 * limit:
        return None
    message = f"The service is busy with {admitted} requests, its limit (--max-requests). Try again."
    return RequestError(Reason.OVERLOADED, message)
