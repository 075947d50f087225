"""What each tenant has used: for its limits, and for the metrics."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from vinotap_service.config.schema import Limits
from vinotap_service.keys import Keys, Quota

_MOST_UNKEYED = 1000  # a service with no keys takes the name of a tenant from any caller
_NO_TENANT, _OVERFLOW = "(none)", "(others)"


@dataclass(slots=True)
class Account:
    quota: Quota = field(default_factory=Quota)
    active: int = 0  # requests that hold a place
    requests: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    refusals: Counter[str] = field(default_factory=lambda: Counter(overloaded=0, rate_limited=0))
    _paid_at: float = 0  # when its rate will have paid for all the tokens so far

    def spend(self, prompt_tokens: int = 0, generated_tokens: int = 0) -> None:
        self.prompt_tokens += prompt_tokens
        self.generated_tokens += generated_tokens
        if rate := self.quota.tokens_per_minute:
            self._paid_at = max(self._paid_at, time.monotonic()) + 60 * (prompt_tokens + generated_tokens) / rate

    def set_quota(self, quota: Quota) -> None:
        """The tokens that it owes are paid off at the new rate."""
        if (old := self.quota.tokens_per_minute or 0) != (new := quota.tokens_per_minute or 0):
            now = time.monotonic()
            self._paid_at = now + max(self._paid_at - now, 0) * old / new if new else 0
        self.quota = quota

    @property
    def wait_seconds(self) -> float:
        """Until it may start a request again. This is a token bucket that holds one minute's tokens."""
        return max(self._paid_at - 60 - time.monotonic(), 0)


class Accounts:
    def __init__(self, keys: Keys, limits: Limits) -> None:
        self._keys = keys
        self._default = Quota(limits.tenant_requests, limits.tenant_tokens_per_minute)
        self._accounts = {} if keys.required else {"": Account()}

    def __getitem__(self, tenant: str) -> Account:
        if not (self._keys.required or tenant in self._accounts) and len(self._accounts) >= _MOST_UNKEYED:
            tenant = _OVERFLOW
        account = self._accounts.get(tenant) or self._accounts.setdefault(tenant, Account())
        own = self._keys.quotas.get(tenant, Quota())
        account.set_quota(Quota(*(given or default for given, default in zip(own, self._default, strict=True))))
        return account

    @property
    def active_tenants(self) -> int:
        return sum(account.active > 0 for account in self._accounts.values())

    def collect(self, only: str | None) -> Iterator[Metric]:
        """Of all tenants, or `only` one. A tenant with a key has its series before its first request."""
        tenants = {*self._keys.quotas, *self._accounts} if only is None else {only}
        shown = {tenant or _NO_TENANT: self[tenant] for tenant in sorted(tenants)}
        for kind, name, attribute, meaning in (
            (GaugeMetricFamily, "requests_active", "active", "Requests that hold a place, running or waiting."),
            (CounterMetricFamily, "requests", "requests", "Requests admitted."),
            (CounterMetricFamily, "prompt_tokens", "prompt_tokens", "Prompt tokens, cached or not."),
            (CounterMetricFamily, "generated_tokens", "generated_tokens", "Tokens generated."),
        ):
            family = kind(f"vinotap_tenant_{name}", meaning, labels=["tenant"])
            for tenant, account in shown.items():
                family.add_metric([tenant], getattr(account, attribute))
            yield family
        refusals = CounterMetricFamily("vinotap_tenant_refusals", "Requests not admitted.", labels=["tenant", "reason"])
        for tenant, account in shown.items():
            for reason, count in account.refusals.items():
                refusals.add_metric([tenant, reason], count)
        yield refusals
        meaning = "Lines of the key file that are not in force; 1 if it cannot be read."
        yield GaugeMetricFamily("vinotap_key_file_problems", meaning, len(self._keys.problems))
