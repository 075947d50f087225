"""The dashboard and the alert rules, against promtool and a real Prometheus."""

import json
import math
import re
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest
import yaml

from tests.support.needs import ROOT, program
from tests.support.servers import Server, free_port, wait_for

DASHBOARD = json.loads((ROOT / "deploy/grafana.json").read_text())
[GROUP] = yaml.safe_load((ROOT / "deploy/alerts.yml").read_text())["groups"]
RULES = {rule["alert"]: rule for rule in GROUP["rules"]}

STEADY, RISING, ONCE = "0x90", "0+60x90", "0x58 1x30"  # a sample a minute; the alerts are read after an hour


def counting(series, firing):
    """An alert's series when it must fire, and when it must not."""
    return {series: firing}, {series: STEADY}


def waits(share_within_10_s):
    name = "vinotap_queue_wait_seconds_bucket"
    return {
        f'{name}{{le="10.0"}}': f"0+{share_within_10_s}x90",
        **{f'{name}{{le="{le}"}}': "0+100x90" for le in ("25.0", "+Inf")},
    }


def http(**by_status):
    probes = {'{route="/health", status="503"}': RISING, '{route="/metrics", status="200"}': "0+6000x90"}
    calls = {f'{{route="/chat", status="{name[1:]}"}}': f"0+{count}x90" for name, count in by_status.items()}
    return {f"vinotap_http_requests_total{labels}": values for labels, values in (probes | calls).items()}


SCENES = [
    ("VinotapUnreachable", {'up{job="vinotap"}': STEADY}, {'up{job="vinotap"}': "1x59 0", 'up{job="other"}': STEADY}),
    ("VinotapReplicaDown", {"vinotap_service_up": "1x50 0x30"}, {"vinotap_service_up": "1x58 0 0 1x30"}),
    ("VinotapHttpErrors", http(_200=90, _503=10), http(_200=50, _429=49, _503=1)),
    ("VinotapHttpErrors", http(_503=1), http()),
    ("VinotapModelFailed", *counting("vinotap_model_failures_total", ONCE)),
    ("VinotapInternalErrors", {"vinotap_errors_total": ONCE}, {"vinotap_errors_total": "5x58 0x30"}),  # a restart
    ("VinotapStoreUnavailable", *counting('vinotap_refusals_total{reason="store_unavailable"}', ONCE)),
    ("VinotapStoreFull", *counting('vinotap_refusals_total{reason="store_full"}', ONCE)),
    ("VinotapKeyFileProblem", *counting("vinotap_key_file_problems", "0x50 1x30")),
    (
        "VinotapOverloaded",
        {'vinotap_refusals_total{reason="overloaded"}': RISING},
        {'vinotap_refusals_total{reason="overloaded"}': "0x58 900x30", 'vinotap_refusals_total{reason="x"}': RISING},
    ),
    ("VinotapLongQueue", waits(80), waits(99)),
    ("VinotapKvCacheTooSmall", {"vinotap_preemptions_total": RISING}, {"vinotap_preemptions_total": "0+1x90"}),
    (
        "VinotapModelReloading",
        {"vinotap_model_loads_total": "0+1x90"},
        {f'vinotap_model_loads_total{{replica="{number}"}}': ONCE for number in range(8)},
    ),
    ("VinotapTenantLimited", *counting('vinotap_tenant_refusals_total{reason="rate_limited"}', RISING)),
]


def filled_in(query):
    """As Grafana sends it when each variable is at "All"."""
    return re.sub(r"\$(job|instance|model)\b", ".*", query).replace("$__rate_interval", "5m")


def panel_queries():
    return [filled_in(target["expr"]) for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]


def promtool(*arguments):
    result = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def folder(tmp_path):
    for name in ("prometheus.yml", "alerts.yml"):
        shutil.copy(ROOT / "deploy" / name, tmp_path)
    (tmp_path / "vinotap.key").write_text("watch\n")
    return tmp_path


def test_promtool_passes_the_config_the_rules_and_the_dashboard(folder):
    promtool("check", "config", folder / "prometheus.yml")
    rules = [{"record": f"panel:query{index}", "expr": query} for index, query in enumerate(panel_queries())]
    (folder / "panels.yml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    promtool("check", "rules", "--lint-fatal", folder / "alerts.yml", folder / "panels.yml")


def test_each_alert_fires_and_stays_quiet(folder):
    def case(series, alerts):
        firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
        expected = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts]
        return {
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "interval": "1m",
            "promql_expr_test": [{"expr": firing, "eval_time": "1h", "exp_samples": expected}],
        }

    assert {name for name, *_ in SCENES} == set(RULES)
    tests = [one for name, firing, quiet in SCENES for one in (case(firing, [name]), case(quiet, []))]
    (folder / "tests.yml").write_text(yaml.safe_dump({"rule_files": ["alerts.yml"], "tests": tests}))
    promtool("test", "rules", folder / "tests.yml")


def test_the_manual_names_each_alert():
    assert set(re.findall(r"`(Vinotap\w+)`", (ROOT / "docs/monitoring.md").read_text())) == set(RULES)


@contextmanager
def prometheus(folder, server):
    """Yields a function that calls its API."""
    config, address = folder / "prometheus.yml", f"127.0.0.1:{free_port()}"
    config.write_text(
        config.read_text().replace("127.0.0.1:8000", f"127.0.0.1:{server.http_port}").replace("15s", "1s")
    )
    flags = f"--config.file={config}", f"--storage.tsdb.path={folder / 'data'}", f"--web.listen-address={address}"

    def ask(path, **parameters):
        with suppress(httpx.TransportError):
            if (response := api.get(path, params=parameters)).status_code != 503:  # while it starts
                return response.raise_for_status().json()["data"]
        return None

    with (
        httpx.Client(base_url=f"http://{address}/api/v1", timeout=60, trust_env=False) as api,
        subprocess.Popen([program("prometheus"), *flags]) as process,
    ):
        try:
            wait_for(lambda: ask("targets"))
            yield ask
        finally:
            process.kill()


@pytest.mark.slow
def test_every_query_returns_data_from_a_running_server(tiny_export, folder):
    def values(query):
        found = ask("query", query=query)["result"]
        return [value for one in found if not math.isnan(value := float(one["value"][1]))]

    def generate():
        body = {"prompt": "Hi", "max_tokens": 4, "ignore_eos": True}
        return server.http.post("/v1/completions", json=body, headers={"authorization": "Bearer work"})

    def without_data():
        generate().raise_for_status()
        return [query for query in queries if not values(query)]

    thresholdless = [re.fullmatch(r"(.*) (?:>|==) [\d.]+", rule["expr"], re.DOTALL)[1] for rule in RULES.values()]
    queries = [*panel_queries(), *thresholdless]
    keys = "--api-key", "prometheus:watch operator", "--api-key", "team:work"
    with Server(tiny_export, "--replicas", 2, *keys) as server, prometheus(folder, server) as ask:
        wait_for(lambda: sum(values("vinotap_model_ready")) == 2, 300)
        # Before any request, so that an alert on a count sees its first event.
        early = [query for query in thresholdless if "_http_" not in query and "_bucket" not in query]
        wait_for(lambda: values("rate(vinotap_model_loads_total[5m])"))
        assert [query for query in early if not values(query)] == []
        with suppress(AssertionError):
            wait_for(lambda: not without_data(), 30)
        assert without_data() == []

        for variable in DASHBOARD["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled_in(variable["query"])).groups()
            assert ask(f"label/{label}/values", **{"match[]": series})
        # Each replica is counted, and once.
        served = server.http.get("/stats", headers={"authorization": "Bearer work"}).json()["totals"]["completed"]
        wait_for(lambda: sum(values('vinotap_tenant_generated_tokens_total{tenant="team"}')) == 4 * served)
        assert len(values("vinotap_memory_bytes")) == 2
        assert {rule["health"] for rule in ask("rules")["groups"][0]["rules"]} == {"ok"}
