// The Chat view: opens the conversation in the address, and sends its messages.
import { isLeaving } from "./account.js";
import { drawAttachments, isRecording } from "./attachments.js";
import { takeOverDrafts } from "./closed-tabs.js";
import { changed, onChange, questionOf } from "./conversation.js";
import { allConversations, conversationOf, follow, list, refreshList, rename, sync } from "./conversations.js";
import { byId, isEnter, setText, swap } from "./dom.js";
import { counted, dotted } from "./format.js";
import { onAbilities } from "./models.js";
import { chosenSettings, showSettings } from "./settings.js";
import { addressOf, drawSidebar, expiresSoon, expiryOf } from "./sidebar.js";
import { newId } from "./storage.js";
import { drawTranscript, scrollToEnd } from "./transcript.js";
import { drawUnanswered } from "./unanswered.js";

const [view, question, send, stop] = ["chat-view", "question", "send", "stop"].map(byId);
const blank = Object.assign(conversationOf(""), { turns: [] }); // holds the draft at "#chat", and is never sent

let current = blank;
let isDrawDue = false;

function placeholder() {
  if (!current.turns) return list.error || current.error ? "This conversation cannot be opened now." : "Loading\u2026";
  if (current.turns.length || current.unanswered.length) return "";
  if (current === blank || current.hasUnsentWork) return "Ask a question to begin. You can also attach, paste or drop a file.";
  return "There is no such conversation. It may have expired or been deleted.";
}

function draw() {
  isDrawDue = false;
  drawSidebar(current, blank);
  drawTranscript(current, revise);
  drawUnanswered(current, resend);
  drawAttachments(current);
  const title = current === blank ? "New conversation" : current.title;
  if (!view.hidden) document.title = dotted(current !== blank && title, "vinotap");
  setText(byId("title"), title);
  setText(byId("expiry"), expiryOf(current));
  byId("expiry").classList.toggle("error", expiresSoon(current));
  setText(byId("placeholder"), placeholder());
  setText(byId("chat-error"), current.error);
  swap(...(current.running ? [send, stop] : [stop, send]), question);
  send.disabled = !current.turns || isRecording();
}

// The box changes at once, or a key pressed before the next frame would bring its old text back.
function drawSoon() {
  if (question.value !== current.draft.text) question.value = current.draft.text;
  if (!isDrawDue) requestAnimationFrame(draw);
  isDrawDue = true;
}

function start(answering) {
  scrollToEnd();
  question.focus();
  return follow(current, answering);
}

function submit() {
  const { turns, running, draft } = current;
  if (!turns || running || isRecording() || !(draft.text.trim() || draft.files.length)) return;
  if (current === blank) {
    current = Object.assign(conversationOf(newId()), { turns: [], draft: blank.takeDraft() });
    blank.error = "";
    history.replaceState(null, "", (byId("chat-link").href = addressOf(current)));
  }
  start(current.send(chosenSettings()));
}

function resend(unanswered) {
  if (current.turns && !current.running) start(current.resend(chosenSettings(), unanswered));
}

const titleFrom = (turn) => [...(questionOf(turn)?.content ?? "")].slice(0, 80).join("");

async function revise(turn, change) {
  const conversation = current;
  const { turns, running } = conversation;
  const later = turns.length - 1 - turns.indexOf(turn);
  if (running || (later && !confirm(`This also removes the ${counted(later, "turn")} after it. Go on?`))) return;
  await start(conversation.revise(chosenSettings(), { ...change, turn_id: turn.id, later_turns: later }));
  // A title that was taken from the first question follows it.
  const [oldTitle, title] = [turn, conversation.turns[0] ?? turn].map(titleFrom);
  const isOutdated = turn === turns[0] && title !== oldTitle && conversation.stored?.title === oldTitle;
  if (isOutdated) await rename(conversation, title).catch(() => {}); // the old title is still a title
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
export function keepUp(mayHaveChanged, isBack) {
  for (const one of isBack ? allConversations() : []) one.error = "";
  const hasFailed = list.error || (!current.turns && current.error);
  if (mayHaveChanged || hasFailed) (current === blank ? refreshList : sync)(current);
  drawSoon(); // for the times of expiry
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  submit();
};
question.oninput = () => current.setDraft({ text: question.value });
byId("pane").onkeydown = ({ key, target }) => {
  if (key === "Escape") current.running?.abort();
};
question.onkeydown = (event) => {
  if (!isEnter(event)) return;
  event.preventDefault();
  submit();
};
stop.onclick = ({ detail: clicks }) => {
  if (clicks < 2) current.running?.abort(); // not the second half of a double click on Send
};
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
  if (!isLeaving && (isRecording() || allConversations().some(({ draft }) => draft.files.length))) event.preventDefault();
});
takeOverDrafts();
onChange(drawSoon);
onAbilities(drawSoon);
