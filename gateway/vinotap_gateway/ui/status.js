// The Status view. Each figure says what it covers, and none stays up once the server has stopped answering.
import { call, patience } from "./api.js";
import { barChart } from "./chart.js";
import { byId, element, setText, sleep, table } from "./dom.js";
import { counted, dotted, percent, relative, rounded } from "./format.js";
import { chosenModel, stateName } from "./models.js";

const POLL_MS = 2000;
const TIMES = { ttft_ms: "First token, ms", queue_wait_ms: "In the queue, ms", total_ms: "Whole reply, ms", tps: "Tokens a second" };

let isPolling = false;

const card = (title, ...content) => element("section", { className: "card" }, element("h2", {}, title), ...content);
const quiet = (text) => element("p", { className: "quiet" }, text);
const sum = (items, name) => items.reduce((total, item) => total + item[name], 0);

function figures(facts) {
  const shown = (value) => (typeof value === "number" ? rounded(value, Number.isInteger(value) ? 0 : 2) : String(value ?? "none"));
  return table([], Object.entries(facts).map(([name, value]) => [name.replaceAll("_", " "), shown(value)]));
}

function charts(replies) {
  const each = (name) => replies.map((reply) => reply[name]);
  const span = `${relative(-replies[0].ago_s)} to ${relative(-replies.at(-1).ago_s)}`;
  return [
    element(
      "div",
      { className: "charts" },
      // A reply of one token has no speed.
      barChart("Speed", each("tps").map((tps) => tps || null), (value) => `${rounded(value, 1)} tokens/s`),
      barChart("Wait for first token", each("ttft_ms"), (value) => `${rounded(value)} ms`),
      barChart("Prompt from cache", each("cached_share"), percent, 1),
    ),
    quiet(`A bar for each reply: the last ${counted(replies.length, "reply", "replies")}, from ${span}.`),
  ];
}

// `copies` is the model on each replica that has it.
function modelCard(name, copies, stats) {
  const states = new Set(copies.map(({ state, detail }) => [stateName(state), detail].filter(Boolean).join(": ")));
  const [task, blocks] = [copies.find((one) => one.task)?.task, sum(copies, "kv_blocks_total")];
  const replies = stats.replies.filter(({ model }) => model === name);
  const totals = stats.models[name] ?? {};
  const now = dotted(
    `Now: ${sum(copies, "running")} running`,
    `${sum(copies, "waiting")} waiting`,
    blocks && `KV cache ${percent(sum(copies, "kv_blocks_used") / blocks)} in use`,
    `${rounded(sum(copies, "memory_bytes") / 2 ** 20)} MiB`,
  );
  const since = dotted(
    `Since the start: ${rounded(totals.completed)} completed`,
    `${rounded(totals.refusals)} refused`,
    `${rounded(totals.errors)} failed`,
  );
  const recent = replies.length ? charts(replies) : task === "generate" ? [quiet("No replies yet.")] : [];
  const state = element("p", { className: copies.some((one) => one.state === "failed") ? "error" : "" }, dotted(...states, task));
  return card(name, state, quiet(now), quiet(since), ...recent);
}

function timesCard({ count, ...recent }) {
  const rows = Object.entries(TIMES).map(([name, label]) => [label, ...Object.values(recent[name]).map((one) => rounded(one))]);
  const title = count ? `The last ${counted(count, "reply", "replies")} of all models` : "No replies yet";
  return card(title, table(["Percentile", "50th", "95th", "99th"], rows));
}

function governorCards({ model, sensors, controller, ranks }) {
  const row = (one) => [one.rank, rounded(one.step_ms, 1), rounded(one.perplexity, 2), rounded(one.top_token_agreement, 2)];
  const byRank = table(["Rank", "ms a token", "Perplexity", "Agreement"], ranks.map(row));
  const ofModel = ranks.length ? [card(`Ranks of ${model}`, byRank), card("Its controller", figures(controller))] : [];
  return [...ofModel, card("Sensors", figures(sensors))];
}

async function readCards() {
  const get = (path) => call(path, { signal: patience() });
  const [stats, { replicas }] = await Promise.all([get("stats"), get("pool/status")]);
  if (!stats.replicas) throw new Error("The service does not answer.");
  // Asking for a model that cannot be served would count as a refusal.
  const serves = ({ ready, models }) => ready && models.some(({ name, task }) => name === chosenModel() && task === "generate");
  const telemetry = replicas.some(serves) && (await get(`health/telemetry?model=${encodeURIComponent(chosenModel())}`).catch(unlessSilent));
  const byName = Map.groupBy(replicas.flatMap(({ models }) => models), ({ name }) => name);
  const rows = replicas.map((one) => [one.address, one.ready ? "ready" : one.pid ? "not ready" : "down", one.running, one.waiting]);
  return {
    models: [...byName].map(([name, copies]) => modelCard(name, copies, stats)),
    tables: [
      timesCard(stats.recent),
      card("Replicas", table(["Address", "State", "Running", "Waiting"], rows)),
      card("Totals since the start", figures(stats.totals)),
      ...(telemetry ? governorCards(telemetry) : []),
    ],
  };
}

function unlessSilent(error) {
  if (!error.status) throw error;
}

function draw({ models = [], tables = [], problem = "" }) {
  byId("model-cards").replaceChildren(...models);
  byId("tables").replaceChildren(...tables);
  setText(byId("status-error"), problem && `There are no current figures. ${problem}`);
}

export async function show() {
  if (isPolling) return;
  isPolling = true;
  for (; !byId("status-view").hidden; await sleep(POLL_MS)) {
    draw(document.hidden ? {} : await readCards().catch(({ message }) => ({ problem: message })));
  }
  draw({});
  isPolling = false;
}
