"""Keys as people write them, and each tenant's limits and usage."""

import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.in_process import LocalService
from vinotap_service import keys as keys_module
from vinotap_service.config.schema import Limits
from vinotap_service.errors import Reason, RequestError, StartupError
from vinotap_service.host.admission import place
from vinotap_service.keys import Keys, Quota
from vinotap_service.tasks import accounts as accounts_module
from vinotap_service.tasks.accounts import Accounts


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=time.monotonic())
    for module in keys_module, accounts_module:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def tenants_of(keys, *names):
    return [keys.tenant_of(f"Bearer {name}") for name in names]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_key_file_with_comments_as_editors_save_it(tmp_path, encoding, end):
    lines = [
        "# Café… keys",
        "  ann:a#1  # José's laptop",
        "bob:b\toperator requests=3\t# until June: bob:old",
        "bob:b2 tokens-per-minute=600 requests=5 ",
        "#cat:c",
    ]
    (file := tmp_path / "keys").write_bytes(end.join(lines).encode(encoding))
    keys = Keys(file=file)
    assert tenants_of(keys, "a#1", "a", "b", "b2", "old", "c") == ["ann", None, "bob", "bob", None, None]
    assert [keys.is_operator(f"Bearer {key}") for key in ("b", "b2")] == [True, False]
    assert keys.quotas == {"ann": Quota(), "bob": Quota(3, 600)}


@pytest.mark.parametrize(
    "bad",
    ["cat:secret word", "cat:secret requests=0", "cat:secret tokens-per-minute=1,000", "cat: secret", "cat:sécret"],
)
def test_a_bad_line_stops_a_start_but_keeps_no_revoked_key_valid(tmp_path, clock, caplog, bad):
    (file := tmp_path / "keys").write_text("ann:a\nbob:b\n")
    keys = Keys(file=file)
    file.write_text(f"ann:a\n{bad}\ndan:d")
    for _ in range(2):
        clock.now += 2
        assert tenants_of(keys, "a", "b", "secret", "d") == ["ann", None, None, "dan"]
    assert [record.getMessage()[:29] for record in caplog.records] == ["Line 2 of --api-key-file must"]
    assert "cret" not in caplog.text
    assert len(keys.problems) == 1
    with pytest.raises(StartupError, match="Line 2"):
        Keys(file=file)


def test_a_key_that_two_tenants_claim_is_neithers_and_a_missing_file_changes_nothing(tmp_path, clock):
    (file := tmp_path / "keys").write_text("ann:a\nbob:b\n")
    keys = Keys(file=file)
    file.write_text("cat:a\nann:a\nbob:b\n")
    clock.now += 2
    assert tenants_of(keys, "a", "b") == [None, "bob"]
    file.unlink()
    clock.now += 2
    assert tenants_of(keys, "a", "b") == [None, "bob"]
    assert keys.problems[0].startswith("Cannot read")


def admit(accounts, tenants, limit=8):
    """How many of these requests, which all stay, are admitted for each tenant."""
    admitted = ""
    with ExitStack() as places:
        for tenant in tenants:
            try:
                places.enter_context(place(accounts, tenant, len(admitted), limit))
            except RequestError:
                continue
            admitted += tenant
    return {tenant: admitted.count(tenant) for tenant in tenants}


def test_a_full_service_admits_a_tenant_up_to_an_equal_share_and_no_number_of_tenants_doubles_it():
    accounts = Accounts(Keys(), Limits())
    assert admit(accounts, "a" * 20 + "b" * 20 + "a" + "c" * 20) == {"a": 8, "b": 4, "c": 3}
    assert sum(admit(accounts, "abcdefghijklmnopqrstuvwxyz" * 3).values()) == 16
    assert accounts.active_tenants == 0


def test_a_keys_own_limit_overrides_the_flag():
    accounts = Accounts(Keys(["a:1 requests=5", "b:2"]), Limits(tenant_requests=2))
    assert admit(accounts, "ab" * 9) == {"a": 5, "b": 2}


def test_a_tenant_is_told_how_long_to_wait_and_saves_up_one_minute_at_most(clock):
    accounts = Accounts(Keys(), Limits(tenant_tokens_per_minute=600))
    for _ in range(2):
        accounts["a"].spend(500, 99)
        assert admit(accounts, "a") == {"a": 1}
        accounts["a"].spend(generated_tokens=196)
        with pytest.raises(RequestError) as caught, place(accounts, "a", 0, 8):
            pass
        assert (caught.value.reason, caught.value.retry_seconds) == (Reason.RATE_LIMITED, 20)
        clock.now += 19
        assert admit(accounts, "ab") == {"a": 0, "b": 1}
        clock.now += 1
        assert admit(accounts, "a") == {"a": 1}
        clock.now += 3600


def test_raising_a_limit_in_the_file_shortens_the_wait(tmp_path, clock):
    (file := tmp_path / "keys").write_text("a:1 tokens-per-minute=60")
    accounts = Accounts(Keys(file=file), Limits())
    accounts["a"].spend(1262)
    file.write_text("a:1 tokens-per-minute=600")
    clock.now += 2
    assert accounts["a"].wait_seconds == pytest.approx(66)


def test_made_up_tenants_make_a_bounded_number_of_series():
    accounts = Accounts(Keys(), Limits())
    for number in range(3000):
        accounts[str(number)].spend(1)
    [tokens] = [family for family in accounts.collect(None) if family.name == "vinotap_tenant_prompt_tokens"]
    assert len(tokens.samples) <= 1002
    assert sum(sample.value for sample in tokens.samples) == 3000


@pytest.fixture(scope="module")
def service(tiny_export):
    keys = "ann:a tokens-per-minute=60", "bob:b", "ops:o operator"
    with LocalService(tiny_export, *(word for key in keys for word in ("--api-key", key))) as service:
        yield service


def test_over_http_a_limit_is_a_429_and_usage_is_shown_to_its_tenant_and_the_operator(service):
    def complete(key, tokens):
        body = {"prompt": [5] * 10, "max_tokens": tokens, "ignore_eos": True}
        return service.http.post("/v1/completions", json=body, headers={"authorization": f"Bearer {key}"})

    def usage(key):
        text = service.http.get("/metrics", headers={"authorization": f"Bearer {key}"}).text
        return [
            (sample.name.removeprefix("vinotap_tenant_"), sample.labels["tenant"], sample.value)
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if "tenant" in sample.labels and sample.value
        ]

    assert complete("a", 400).status_code == 200
    refusal = complete("a", 1)
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "rate_limited")
    assert 200 < int(refusal.headers["retry-after"]) <= 350
    assert complete("b", 7).status_code == 200
    bobs = [("requests_total", "bob", 1), ("prompt_tokens_total", "bob", 10), ("generated_tokens_total", "bob", 7)]
    assert usage("b") == bobs
    assert {*bobs, ("generated_tokens_total", "ann", 400), ("refusals_total", "ann", 1)} < set(usage("o"))
