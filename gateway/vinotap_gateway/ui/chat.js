import { call, events, get } from "./api.js";
import { byId, element, remembered, rounded } from "./dom.js";
import { render } from "./markdown.js";

const [messages, question, settings, sessions] = ["messages", "question", "settings", "sessions"].map(byId);
const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(36)).join("");

let session = remembered.get("session", newId());
let pictures = [];
let running = null;

class Bubble {
  constructor({ role, content = "", images = [], reasoning = "", stopped }) {
    this.thought = element("div");
    this.folded = element("details", {}, element("summary", {}, "Reasoning"), this.thought);
    this.body = element("div", { className: "body" });
    this.note = element("p", { className: "quiet" }, stopped ? "Stopped." : "");
    const shown = images.map((src) => element("img", { src, alt: "An attached picture" }));
    this.node = element("article", { className: role }, ...shown, this.folded, this.body, this.note);
    Object.assign(this, { role, text: "" });
    messages.append(this.node);
    this.add(content, reasoning);
    messages.scrollTop = messages.scrollHeight;
  }

  add(text, reasoning) {
    const following = messages.scrollHeight - messages.scrollTop - messages.clientHeight < 80;
    this.text += text;
    this.thought.append(reasoning);
    this.folded.hidden = !this.thought.textContent;
    this.body.replaceChildren(...(this.role === "assistant" ? render(this.text) : [element("p", {}, this.text)]));
    if (following) messages.scrollTop = messages.scrollHeight;
  }
}

function showError(error) {
  messages.append(element("p", { className: "error", role: "alert" }, error.message));
  messages.scrollTop = messages.scrollHeight;
}

function chosenSettings() {
  const read = (input) => ({ checkbox: input.checked, number: input.valueAsNumber })[input.type] ?? input.value;
  const inputs = [...settings.elements].filter((input) => input.name && input.value);
  return Object.fromEntries(inputs.map((input) => [input.name, read(input)]));
}

function attach(images) {
  pictures = images;
  const button = (src) =>
    element(
      "button",
      { type: "button", title: "Remove", onclick: () => attach(pictures.filter((other) => other !== src)) },
      element("img", { src, alt: "Remove this picture" }),
    );
  byId("attachments").replaceChildren(...pictures.map(button));
}

function attachFiles(files) {
  for (const file of files) {
    const reader = Object.assign(new FileReader(), { onload: () => attach([...pictures, reader.result]) });
    reader.readAsDataURL(file);
  }
}

function setRunning(controller) {
  running = controller;
  [byId("send").hidden, byId("stop").hidden, messages.ariaBusy] = [Boolean(running), !running, Boolean(running)];
}

function summary(done) {
  const cut = done.finish_reason === "length" ? " \u00b7 cut off at the token limit" : "";
  const dropped = done.dropped_turns ? ` \u00b7 the first ${done.dropped_turns} turns no longer fit the context` : "";
  return `${done.total_tokens} tokens \u00b7 ${rounded(done.tps)} a second \u00b7 first after ${rounded(done.ttft_ms)} ms${cut}${dropped}`;
}

const historyOf = (id) => get(`chat/history?session_id=${encodeURIComponent(id)}`);

// To the service, a broken connection is a caller who stopped.
const wasStored = (id, turnsBefore) => historyOf(id).then(({ turns }) => turns > turnsBefore, () => false);

async function send() {
  const [message, images] = [question.value, pictures];
  if (running || !(message.trim() || images.length)) return;
  messages.querySelector(".error")?.remove();
  const turns = messages.querySelectorAll(".assistant").length;
  const [asked, reply] = [new Bubble({ role: "user", content: message, images }), new Bubble({ role: "assistant" })];
  question.value = "";
  attach([]);
  setRunning(new AbortController());
  remembered.set("session", session);
  reply.node.classList.add("waiting");
  try {
    const body = { ...chosenSettings(), message, images, session_id: session };
    for await (const event of events("chat", body, running.signal)) {
      if (event.type === "done") reply.note.textContent = summary(event);
      else reply.add(...(event.type === "token" ? [event.text, ""] : ["", event.text]));
    }
  } catch (error) {
    const stopped = error.name === "AbortError";
    if (stopped && (reply.text || reply.thought.textContent)) {
      reply.note.textContent = "Stopped.";
    } else if (!stopped && !error.status && (await wasStored(session, turns))) {
      reply.note.textContent = `Stopped. ${error.message}`;
    } else {
      // A failed turn is not stored, so it goes back to be sent again.
      for (const bubble of [asked, reply]) bubble.node.remove();
      question.value ||= message;
      attach([...images, ...pictures]);
      if (!stopped) showError(error);
    }
  }
  reply.node.classList.remove("waiting");
  setRunning(null);
  question.focus();
  listSessions();
}

async function listSessions() {
  const listed = (await get("chat/sessions?limit=1000").catch(() => ({ sessions: [] }))).sessions;
  listed.sort((a, b) => a.last_active_ago_s - b.last_active_ago_s);
  if (!listed.some((one) => one.session_id === session)) listed.unshift({ session_id: session, title: "New chat" });
  sessions.replaceChildren(...listed.map((one) => new Option(one.title || "A picture", one.session_id)));
  sessions.value = session;
}

async function open(id) {
  running?.abort();
  remembered.set("session", (session = id));
  messages.replaceChildren();
  listSessions();
  try {
    const { history } = await historyOf(id);
    if (id !== session || running) return;
    messages.replaceChildren();
    for (const said of history.filter((one) => one.role !== "system")) new Bubble(said);
  } catch (error) {
    if (error.status !== 404) showError(error);
  }
}

export async function serverIsReady() {
  const [{ data }, { modalities, chat_template_caps }] = await Promise.all([get("v1/models"), get("props")]);
  settings.model.replaceChildren(...data.map(({ id }) => new Option(id)));
  for (const [name, value] of Object.entries(remembered.get("settings", {}))) {
    if (settings[name]) settings[name][typeof value === "boolean" ? "checked" : "value"] = value;
  }
  settings.model.value ||= data[0].id;
  byId("attach").hidden = !modalities.vision;
  settings.enable_thinking.disabled = !chat_template_caps.supports_thinking;
  settings.enable_thinking.checked &&= chat_template_caps.supports_thinking;
  if (!running) await open(session);
}

export const show = () => question.focus();

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
question.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
question.onpaste = (event) => attachFiles(event.clipboardData.files);
byId("chat-view").ondragover = (event) => event.preventDefault();
byId("chat-view").ondrop = (event) => {
  if (event.dataTransfer.files.length) event.preventDefault();
  attachFiles(event.dataTransfer.files);
};
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attachFiles(target.files);
  target.value = "";
};
byId("stop").onclick = () => running?.abort();
byId("new-chat").onclick = () => open(newId());
byId("delete-chat").onclick = () =>
  confirm("Delete this conversation?") && call("chat/reset", { session_id: session }).then(() => open(newId()), showError);
byId("show-settings").onclick = () => byId("settings-dialog").showModal();
settings.onchange = () => remembered.set("settings", chosenSettings());
sessions.onchange = () => open(sessions.value);
