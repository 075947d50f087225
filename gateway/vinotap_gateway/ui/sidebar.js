// The list of conversations, and the dialog that renames, exports and deletes one.
import { allConversations, list, remove, rename } from "./conversations.js";
import { button, byId, element, setChildren, setText } from "./dom.js";
import { download } from "./export.js";
import { relative } from "./format.js";

const SOON_MS = 86_400_000;
const MOST_ROWS = 500;

const [search, dialog, newTitle] = ["search", "options-dialog", "new-title"].map(byId);
const rows = new WeakMap();
let subject; // of the dialog

export const addressOf = ({ id }) => `#chat?${new URLSearchParams({ id })}`;

export function expiryOf({ stored }) {
  const left = stored?.expiresAt && (stored.expiresAt - Date.now()) / 1000;
  return !left ? "" : left > 0 ? `Expires ${relative(left)}` : "Expired";
}

export const expiresSoon = ({ stored }) => Boolean(stored?.expiresAt) && stored.expiresAt - Date.now() < SOON_MS;

// Search passes over case and accents.
const folded = (text) => text.normalize("NFKD").replace(/\p{Diacritic}/gu, "").toLowerCase();
const activeAt = ({ stored, touchedAt }) => Math.max(stored?.activeAt ?? 0, touchedAt) || Infinity;

function stateOf(conversation) {
  if (conversation.running) return "Replying\u2026";
  if (conversation.unanswered.length) return "No reply yet";
  if (conversation.draft.text || conversation.draft.files.length) return "Draft";
  return expiresSoon(conversation) ? expiryOf(conversation) : "";
}

function rowOf(conversation, isCurrent) {
  if (!rows.has(conversation)) {
    const [title, state] = [element("span", { dir: "auto" }), element("small")];
    const link = element("a", { href: addressOf(conversation) }, title, state);
    const options = button("\u22ef", () => showOptions(conversation));
    rows.set(conversation, { title, state, link, options, node: element("li", {}, link, options) });
  }
  const { title, state, link, options, node } = rows.get(conversation);
  if (title.textContent !== conversation.title) options.ariaLabel = `Rename, export or delete: ${conversation.title}`;
  setText(title, conversation.title);
  setText(state, stateOf(conversation));
  if (isCurrent !== Boolean(link.ariaCurrent)) link.ariaCurrent = isCurrent ? "page" : null;
  return node;
}

function noteOn(found) {
  if (list.error) return `The conversations cannot be listed. ${list.error}`;
  if (!list.isRead) return "Loading\u2026";
  if (found > MOST_ROWS) return `The newest ${MOST_ROWS} of ${found}. Search for the others.`;
  return found ? "" : search.value ? "No title matches." : "No conversations yet.";
}

// `blank` is the conversation that New leads to, and has no row.
export function drawSidebar(current, blank) {
  const words = folded(search.value).split(/\s+/).filter(Boolean);
  const found = allConversations()
    .filter((one) => one !== blank && (one.stored || one.hasUnsentWork))
    .filter((one) => words.every((word) => folded(one.title).includes(word)))
    .sort((a, b) => activeAt(b) - activeAt(a) || 0);
  setChildren(byId("conversations"), found.slice(0, MOST_ROWS).map((one) => rowOf(one, one === current)));
  setText(byId("list-note"), noteOn(found.length));
  byId("list-note").classList.toggle("error", Boolean(list.error));
}

function showOptions(conversation) {
  subject = conversation;
  newTitle.value = subject.title;
  for (const id of ["new-title", "rename", "export-markdown", "export-json"]) byId(id).disabled = !subject.stored;
  const expiry = expiryOf(subject) && `${expiryOf(subject)}, unless it gets a new message. An export does not expire.`;
  byId("options-expiry").textContent = subject.stored ? expiry : "It is stored once its first reply has ended.";
  byId("options-error").textContent = "";
  dialog.showModal();
  newTitle.select();
}

async function attempt(action) {
  try {
    await action;
    dialog.close();
    return true;
  } catch (error) {
    byId("options-error").textContent = error.message;
    return false;
  }
}

byId("options").onsubmit = (event) => {
  event.preventDefault();
  attempt(rename(subject, newTitle.value.trim()));
};
byId("export-markdown").onclick = () => attempt(download(subject, "md"));
byId("export-json").onclick = () => attempt(download(subject, "json"));
byId("close-options").onclick = () => dialog.close();
byId("delete").onclick = async () => {
  const doomed = subject;
  if (!confirm(`Delete \u201c${doomed.title}\u201d? This cannot be undone.`) || !(await attempt(remove(doomed)))) return;
  if (location.hash === addressOf(doomed)) location.replace("#chat");
  else search.focus(); // the button that had the focus is gone
};
