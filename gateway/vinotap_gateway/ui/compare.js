import { events } from "./api.js";
import { byId, element, rounded, table } from "./dom.js";
import { chosenModel } from "./models.js";

const [form, plain, entropic] = ["comparison", "plain", "entropic"].map(byId);
const SHARED = { max_tokens: 120, temperature: 1, min_p: 0.05, stream: true };

let running;

function choose(mark) {
  if (!mark) return;
  entropic.querySelector(".chosen")?.classList.remove("chosen");
  mark.classList.add("chosen");
  const { alpha, candidates } = mark.trace;
  const rows = candidates.map((one) => [JSON.stringify(one.token), ...[one.p, one.entropy, one.score].map((x) => rounded(x, 3))]);
  byId("candidates").replaceChildren(element("h2", {}, `\u03b1 = ${rounded(alpha, 2)}`), table(["Token", "p", "H", "Score"], rows));
}

function traced(decoder, { bytes, future_entropy: trace }) {
  const text = decoder.decode(new Uint8Array(bytes), { stream: true });
  if (!(trace?.candidates.length > 1)) return text;
  return element("mark", { trace, onpointerenter: ({ target }) => choose(target) }, text);
}

async function write(place, body, signal) {
  const decoder = new TextDecoder();
  place.replaceChildren();
  try {
    for await (const { choices } of events("v1/chat/completions", body, signal)) {
      const [{ delta, logprobs }] = choices;
      place.append(...(logprobs?.content.map((token) => traced(decoder, token)) ?? [delta.content ?? ""]));
    }
  } catch (error) {
    if (error.name !== "AbortError") place.append(element("span", { className: "error", role: "alert" }, error.message));
  }
}

export const show = () => form.prompt.focus();

form.onsubmit = (event) => {
  event.preventDefault();
  running?.abort();
  running = new AbortController();
  const body = { ...SHARED, model: chosenModel(), messages: [{ role: "user", content: form.prompt.value }] };
  write(plain, body, running.signal);
  write(entropic, { ...body, future_entropy: { trace: true } }, running.signal);
};
entropic.onkeydown = ({ key }) => {
  const neighbour = { ArrowRight: "nextElementSibling", ArrowLeft: "previousElementSibling" }[key];
  const current = entropic.querySelector(".chosen");
  if (neighbour) choose(current ? current[neighbour] : entropic.querySelector("mark"));
};
