import { get } from "./api.js";
import { byId, element, rounded, table } from "./dom.js";
import { chosenModel } from "./models.js";

const POINTS = 60;
const percent = (part, whole) => (whole ? (100 * part) / whole : 0);
const sum = (replicas, name) => replicas.reduce((total, replica) => total + replica[name], 0);

const CHARTS = {
  "Load (requests)": ({ replicas }) => ({ running: sum(replicas, "running"), waiting: sum(replicas, "waiting") }),
  "First token (ms)": ({ recent }) => ({ p50: recent.ttft_ms.p50, p95: recent.ttft_ms.p95 }),
  "Speed of a reply (tokens/s)": ({ recent }) => ({ p50: recent.tps.p50, p95: recent.tps.p95 }),
  "KV cache (%)": ({ replicas, totals }) => ({
    "in use": percent(sum(replicas, "kv_blocks_used"), sum(replicas, "kv_blocks_total")),
    "hit rate": percent(totals.cached_tokens, totals.prompt_tokens),
  }),
};

const samples = [];

function shape(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

function chart([title, read]) {
  const rows = samples.map(read);
  const peak = Math.max(1, ...rows.flatMap(Object.values));
  const drawing = shape("svg", { viewBox: `0 0 ${POINTS - 1} 100`, preserveAspectRatio: "none", "aria-hidden": true });
  const legend = Object.entries(rows.at(-1)).map(([name, value], series) => {
    const points = rows.map((row, index) => `${POINTS - rows.length + index},${98 - (96 * row[name]) / peak}`);
    drawing.append(shape("polyline", { class: `series-${series}`, points: points.join(" ") }));
    return element("span", { className: `series-${series}` }, `${rounded(value)} ${name}`);
  });
  const scale = element("div", { className: "quiet" }, `The last minute, from 0 to ${rounded(peak)}`);
  return card(title, element("div", { className: "legend" }, ...legend), drawing, scale);
}

const card = (title, ...content) => element("section", {}, element("h2", {}, title), ...content);

function figures(facts) {
  const shown = (value) => (typeof value === "number" ? String(+value.toFixed(2)) : String(value ?? "none"));
  return table([], Object.entries(facts).map(([name, value]) => [name.replaceAll("_", " "), shown(value)]));
}

function governorCards({ sensors, controller, ranks }) {
  const row = (one) => [one.rank, rounded(one.step_ms, 1), rounded(one.perplexity, 2), rounded(one.top_token_agreement, 2)];
  const byRank = table(["Rank", "ms a token", "Perplexity", "Agreement"], ranks.map(row));
  return [card("Ranks", byRank), card("Sensors", figures(sensors)), card("Controller", figures(controller))];
}

function modelsCard(replicas) {
  const where = (address) => (replicas.length > 1 ? ` on ${address}` : "");
  const row = (address) => (one) => [
    [one.name + where(address), element("div", { className: "quiet" }, one.task ?? "")],
    [one.state, element("div", { className: "quiet" }, one.detail ?? "")],
    one.running,
    rounded(one.memory_bytes / 2 ** 20),
  ];
  const rows = replicas.flatMap(({ address, models }) => models.map(row(address)));
  return card("Models", table(["Model", "State", "Running", "MiB"], rows));
}

export async function refresh() {
  const ofModel = get(`health/telemetry?model=${encodeURIComponent(chosenModel())}`).catch(() => null);
  const [stats, pool, telemetry] = await Promise.all([get("stats"), get("pool/status"), ofModel]);
  if (samples.push({ ...stats, ...pool }) > POINTS) samples.shift();
  const replicas = pool.replicas.map((one) => [one.address, one.ready ? "ready" : "down", one.running, one.waiting]);
  byId("charts").replaceChildren(...Object.entries(CHARTS).map(chart));
  byId("tables").replaceChildren(
    modelsCard(pool.replicas),
    card("Replicas", table(["Address", "State", "Running", "Waiting"], replicas)),
    ...(telemetry ? governorCards(telemetry) : []),
    card("Totals", figures(stats.totals)),
  );
}

export const show = () => refresh().catch(() => {}); // main.js shows a notice if the server is down
