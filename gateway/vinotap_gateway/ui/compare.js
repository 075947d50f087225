// The Compare view: one prompt by both samplers, and why future entropy chose each word.
import { events } from "./api.js";
import { byId, element, swap, table } from "./dom.js";
import { percent, rounded } from "./format.js";
import { chosenModel } from "./models.js";

const [form, plain, entropic, go, stop] = ["comparison", "plain", "entropic", "write-both", "stop-both"].map(byId);
const SHARED = { max_tokens: 120, temperature: 1, min_p: 0.05, stream: true };

let running;

function named({ token, entropy }) {
  if (entropy === null) return "the end of the text";
  return token.trim() ? `\u201c${token.trim()}\u201d` : token.includes("\n") ? "a line break" : "a space";
}

function effectOfLookingAhead(winner, candidates) {
  const [before, after] = [percent(winner.p), percent(winner.score)];
  const rivals = candidates.filter((one) => one !== winner && one.entropy !== null);
  if (before === after || !rivals.length) return `Looking ahead left its chance at ${after}.`;
  const sum = (read) => rivals.reduce((total, one) => total + read(one), 0);
  const leavesMore = winner.entropy > sum(({ p, entropy }) => p * entropy) / sum(({ p }) => p);
  const rose = winner.score > winner.p;
  // The two can disagree, mostly where alpha above 0 evens out the likelihoods.
  const link = leavesMore === rose ? "so" : "but with likelihood weighed in,";
  const ways = `It leaves ${leavesMore ? "more" : "fewer"} ways to go on than its rivals do on average`;
  return `${ways}, ${link} its chance ${rose ? "rose" : "fell"} from ${before} to ${after}.`;
}

function reason(winner, candidates) {
  const standing = winner === candidates[0] ? "It was the likeliest word." : `It was less likely than ${named(candidates[0])}.`;
  const hadBestChance = candidates.every(({ score }) => score <= winner.score);
  const draw = hadBestChance ? "That was the best chance, and it won the draw." : "A rival had a better chance, but lost the draw.";
  return `${standing} ${effectOfLookingAhead(winner, candidates)} ${draw}`;
}

function weight(alpha) {
  const ruler = alpha < 0 ? "likelihood counts for more" : alpha > 0 ? "ways to go on count for more" : "both count the same";
  return `The balance swings as the text goes on. Here ${ruler} (\u03b1 = ${rounded(alpha, 2)}).`;
}

const gauge = (value, text) => [element("meter", { value: value ?? 0, ariaHidden: true }), text];

function choose(mark) {
  if (!mark) return;
  entropic.querySelector(".chosen")?.classList.remove("chosen");
  mark.classList.add("chosen");
  const { alpha, candidates, winner } = mark.choice;
  const cells = (one) => [
    [named(one), ...(one === winner ? [" ", element("b", { className: "badge" }, "won")] : [])],
    gauge(one.p, percent(one.p)),
    gauge(one.entropy, rounded(one.entropy, 2)),
    gauge(one.score, percent(one.score)),
  ];
  const rivals = table(["Word", "Likelihood", "Ways to go on", "Final chance"], candidates.map(cells));
  rivals.rows[1 + candidates.indexOf(winner)].className = "winner";
  byId("candidates").replaceChildren(
    element("h2", {}, `Why ${named(winner)}?`),
    element("p", {}, reason(winner, candidates)),
    rivals,
    element("p", { className: "quiet" }, weight(alpha)),
  );
  byId("choice").hidden = false;
}

function reveal(mark) {
  choose(mark);
  mark?.scrollIntoView({ block: "nearest" });
}

function traced(decoder, { token, bytes, future_entropy: trace }) {
  const text = decoder.decode(new Uint8Array(bytes), { stream: true });
  const winner = trace?.candidates.length > 1 && trace.candidates.find((one) => one.token === token);
  if (!winner) return [text];
  const [, space, word] = text.match(/^( ?)(.+)$/s) ?? ["", "", text]; // the space keeps two marks apart
  const className = winner === trace.candidates[0] ? "" : "upset";
  return [space, element("mark", { className, choice: { ...trace, winner }, onpointerenter: ({ target }) => choose(target) }, word)];
}

async function write(place, body, signal) {
  const decoder = new TextDecoder();
  place.replaceChildren();
  place.ariaBusy = true;
  try {
    for await (const { choices } of events("v1/chat/completions", body, signal)) {
      const [{ delta, logprobs }] = choices;
      place.append(...(logprobs?.content.flatMap((token) => traced(decoder, token)) ?? [delta.content ?? ""]));
    }
  } catch (error) {
    if (error.name === "AbortError") place.append(element("span", { className: "ending quiet" }, "Stopped."));
    else place.append(element("span", { className: "ending error", role: "alert" }, error.message));
  }
  place.ariaBusy = false;
}

export const show = () => form.prompt.focus();

form.onsubmit = async (event) => {
  event.preventDefault();
  if (running) return;
  const { signal } = (running = new AbortController());
  const body = { ...SHARED, model: chosenModel(), messages: [{ role: "user", content: form.prompt.value }] };
  swap(go, stop);
  byId("choice").hidden = true;
  await Promise.all([write(plain, body, signal), write(entropic, { ...body, future_entropy: { trace: true } }, signal)]);
  running = null;
  swap(stop, go);
  if (!entropic.querySelector(".chosen")) reveal(entropic.querySelector(".upset") ?? entropic.querySelector("mark"));
};
stop.onclick = ({ detail: clicks }) => {
  if (clicks < 2) running?.abort(); // not the second half of a double click on Write both
};
byId("compare-view").onkeydown = ({ key }) => {
  if (key === "Escape") running?.abort();
};
entropic.onkeydown = (event) => {
  const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
  const marks = [...entropic.querySelectorAll("mark")];
  if (step) reveal(marks[marks.indexOf(entropic.querySelector(".chosen")) + step]);
};
