import { call, events, get } from "./api.js";
import { byId, element, remembered, rounded } from "./dom.js";
import { render } from "./markdown.js";
import { chosenModel, modelNames, onModelChange } from "./models.js";

const [messages, question, settings, sessions] = ["messages", "question", "settings", "sessions"].map(byId);
const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(36)).join("");

let session = remembered.get("session", newId());
let attached = [];
let running = null;
let adaptedTo = null;

class Bubble {
  constructor({ role, content = "", images = [], documents = [], reasoning = "", stopped }) {
    this.thought = element("div");
    this.folded = element("details", {}, element("summary", {}, "Reasoning"), this.thought);
    this.body = element("div", { className: "body" });
    this.note = element("p", { className: "quiet" }, stopped ? "Stopped." : "");
    const shown = images.map((src) => element("img", { src, alt: "An attached image" }));
    shown.push(...documents.map((name) => element("div", { className: "quiet" }, name || "An attached document")));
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
  attached = images;
  const button = (src) =>
    element(
      "button",
      { type: "button", title: "Remove", onclick: () => attach(attached.filter((other) => other !== src)) },
      element("img", { src, alt: "Remove this image" }),
    );
  byId("attachments").replaceChildren(...attached.map(button));
}

function attachFiles(files) {
  for (const file of files) {
    const reader = Object.assign(new FileReader(), { onload: () => attach([...attached, reader.result]) });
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
  const author = modelNames().length > 1 ? `${done.model} \u00b7 ` : "";
  const warnings = (done.warnings ?? []).map((warning) => ` \u00b7 ${warning}`).join("");
  return `${author}${done.total_tokens} tokens \u00b7 ${rounded(done.tps)} a second \u00b7 first after ${rounded(done.ttft_ms)} ms${cut}${dropped}${warnings}`;
}

const historyOf = (id) => get(`chat/history?session_id=${encodeURIComponent(id)}`);

// The service treats a broken connection as a stop, and stores the turn as far as it got.
const wasStored = (id, turnsBefore) => historyOf(id).then(({ turns }) => turns > turnsBefore, () => false);

async function send() {
  const [message, images] = [question.value, attached];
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
    const { suffix = "", ...options } = chosenSettings();
    const body = { ...options, model: chosenModel() + suffix, message, images, session_id: session };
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
      attach([...images, ...attached]);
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
  sessions.replaceChildren(...listed.map((one) => new Option(one.title || "An image", one.session_id)));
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

// Offers the variants and abilities of the chosen model. Asking for them loads a model that was never loaded.
export async function adaptToModel() {
  const model = chosenModel();
  if (model === adaptedTo) return;
  adaptedTo = model;
  settings.suffix.replaceChildren(new Option("plain", ""));
  settings.enable_thinking.checked = false;
  try {
    const { modalities, chat_template_caps } = await get(`props?model=${encodeURIComponent(model)}`);
    const { data } = await get("v1/models");
    if (model !== adaptedTo) return;
    const owns = (name, id) => `${id}:`.startsWith(`${name}:`);
    const longer = modelNames().filter((name) => name.length > model.length);
    const ids = data.map(({ id }) => id).filter((id) => owns(model, id) && !longer.some((name) => owns(name, id)));
    const { suffix, enable_thinking } = remembered.get("settings", {});
    const option = (value) => new Option(value || "plain", value, false, value === suffix);
    settings.suffix.replaceChildren(...ids.map((id) => option(id.slice(model.length))));
    byId("attach").hidden = !modalities.vision;
    settings.enable_thinking.disabled = !chat_template_caps.supports_thinking;
    settings.enable_thinking.checked = Boolean(enable_thinking) && chat_template_caps.supports_thinking;
  } catch {
    if (model === adaptedTo) adaptedTo = null; // the next health check tries again
  }
}

export async function serverIsReady() {
  await get("v1/models"); // fails, and asks for a key, if one is needed
  for (const [name, value] of Object.entries(remembered.get("settings", {}))) {
    if (settings[name]) settings[name][typeof value === "boolean" ? "checked" : "value"] = value;
  }
  adaptToModel();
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
onModelChange(adaptToModel);
