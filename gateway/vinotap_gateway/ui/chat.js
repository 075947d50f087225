// The Chat view: opens the conversation in the address, and sends its messages.
import { drawAttachments, isRecording } from "./attachments.js";
import { changed, onChange } from "./conversation.js";
import { allConversations, ask, conversationOf, list, refreshList, sync } from "./conversations.js";
import { byId, isEnter, setText, swap } from "./dom.js";
import { counted, dotted } from "./format.js";
import { onAbilities } from "./models.js";
import { chosenSettings, showSettings } from "./settings.js";
import { addressOf, drawSidebar, expiresSoon, expiryOf } from "./sidebar.js";
import { newId, ofTab } from "./storage.js";
import { drawTranscript, scrollToEnd } from "./transcript.js";

const [view, question, send, stop] = ["chat-view", "question", "send", "stop"].map(byId);
const tab = ofTab("view");

let blank = blankConversation(tab.get("blank", newId())); // the one at "#chat", until its first message
let current = blank;
let isDrawDue = false;

function blankConversation(id) {
  tab.set("blank", id);
  return Object.assign(conversationOf(id), { turns: [] });
}

function placeholder() {
  if (!current.turns) return list.error || current.error ? "This conversation cannot be opened now." : "Loading\u2026";
  if (current.turns.length) return "";
  if (current.unconfirmed) return "Your message has no reply yet. It is in the box below, ready to be sent again.";
  if (current === blank || current.hasUnsentWork) return "Ask a question to begin. You can also attach, paste or drop a file.";
  return "There is no such conversation. It may have expired or been deleted.";
}

function draw() {
  isDrawDue = false;
  drawSidebar(current, blank);
  drawTranscript(current, revise);
  drawAttachments(current);
  const title = current === blank ? "New conversation" : current.title;
  if (!view.hidden) document.title = dotted(current !== blank && title, "vinotap");
  setText(byId("title"), title);
  setText(byId("expiry"), expiryOf(current));
  byId("expiry").classList.toggle("error", expiresSoon(current));
  setText(byId("placeholder"), placeholder());
  setText(byId("chat-error"), current.error);
  swap(...(current.running ? [send, stop] : [stop, send]), question);
  send.disabled = !current.turns;
}

// The box changes at once, or a key pressed before the next frame would bring its old text back.
function drawSoon() {
  if (question.value !== current.draft.text) question.value = current.draft.text;
  if (!isDrawDue) requestAnimationFrame(draw);
  isDrawDue = true;
}

function start(revision) {
  ask(current, chosenSettings(), revision);
  drawSoon();
  scrollToEnd();
  question.focus();
}

function submit() {
  const { turns, running, draft } = current;
  if (!turns || running || !(draft.text.trim() || draft.files.length)) return;
  if (current === blank) {
    history.replaceState(null, "", (byId("chat-link").href = addressOf(current)));
    blank = blankConversation(newId());
  }
  start();
}

function revise(turn, change) {
  const later = current.turns.length - 1 - current.turns.indexOf(turn);
  if (current.running || (later && !confirm(`This also removes the ${counted(later, "turn")} after it. Go on?`))) return;
  start({ ...change, turn_id: turn.id, later_turns: later });
}

function showSidebar(isShown) {
  view.classList.toggle("listing", isShown);
  byId("show-sidebar").ariaExpanded = isShown;
}

export function show(query) {
  const wanted = query.get("id") ? conversationOf(query.get("id")) : blank;
  const isAnother = wanted !== current;
  current = wanted;
  byId("chat-link").href = current === blank ? "#chat" : addressOf(current);
  showSidebar(false);
  if (current === blank) refreshList();
  else sync(current);
  drawSoon();
  draw();
  if (isAnother) scrollToEnd();
  question.focus();
}

// Called after each check of the server's health, and when the person comes back to the tab.
export function keepUp(mayHaveChanged) {
  const hasFailed = list.error || (!current.turns && current.error);
  if (mayHaveChanged || hasFailed) (current === blank ? refreshList : sync)(current);
  drawSoon(); // for the times of expiry
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  submit();
};
question.oninput = () => current.edit({ text: question.value });
question.onkeydown = (event) => {
  if (event.key === "Escape") current.running?.abort();
  if (!isEnter(event)) return;
  event.preventDefault();
  submit();
};
stop.onclick = () => current.running?.abort();
byId("search").oninput = changed;
byId("show-settings").onclick = () => showSettings(current);
byId("show-sidebar").onclick = () => {
  showSidebar(!view.classList.contains("listing"));
  if (view.classList.contains("listing")) byId("new-chat").focus();
};
// A link to the conversation that is open changes no address.
byId("sidebar").onclick = ({ target }) => {
  if (!target.closest("a, #skip")) return;
  showSidebar(false);
  question.focus();
};
document.addEventListener("visibilitychange", () => !document.hidden && !view.hidden && keepUp(true));
// Files that were never sent are only in memory.
addEventListener("beforeunload", (event) => {
  const hasLooseFiles = ({ draft, unconfirmed }) => draft.files.length && !unconfirmed?.isInDraft;
  if (isRecording() || allConversations().some(hasLooseFiles)) event.preventDefault();
});
onChange(drawSoon);
onAbilities(drawSoon);
