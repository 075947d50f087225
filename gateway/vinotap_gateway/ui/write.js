import { openSocket } from "./api.js";
import { byId } from "./dom.js";
import { allDrafts, draft, openDraft, saveDraft } from "./drafts.js";
import { chosenModel, onModelChange } from "./models.js";

const [editor, suggestion, note, drafts] = ["editor", "suggestion", "write-note", "drafts"].map(byId);
const PAUSE_MS = 80;
const UNSAVED = "The browser did not save this text. Copy it before you leave.";

let socket, timer;
let newest = 0;
let isSaved = true;

const tell = (problem = "") => (note.textContent = isSaved ? problem : UNSAVED);

const isAtEnd = () => editor.selectionStart === editor.value.length;

function display(text) {
  byId("typed").textContent = editor.value;
  suggestion.textContent = text;
  byId("accept").disabled = !text;
}

function ask() {
  if (!socket || socket.readyState > WebSocket.OPEN) {
    socket = openSocket("ws/autocomplete");
    socket.onopen = ask;
    socket.onclose = () => tell("Suggestions are not available now.");
    socket.onmessage = ({ data }) => {
      const answer = JSON.parse(data);
      tell(answer.error);
      if (answer.id === newest && isAtEnd()) display(answer.suggestion ?? "");
    };
  } else if (socket.readyState === WebSocket.OPEN && isAtEnd()) {
    socket.send(JSON.stringify({ context: editor.value, model: chosenModel(), id: newest }));
  }
}

function drop() {
  newest += 1;
  clearTimeout(timer);
  display("");
}

function accept() {
  const text = suggestion.textContent;
  editor.focus();
  editor.selectionStart = editor.value.length;
  document.execCommand("insertText", false, text); // unlike setting the value, this can be undone
}

function listDrafts() {
  const option = ({ id, text }) => new Option(text.trim().slice(0, 60) || "An empty draft", id);
  drafts.replaceChildren(...[draft, ...allDrafts().filter(({ id }) => id !== draft.id)].map(option));
}

function open(id) {
  openDraft(id);
  editor.value = draft.text;
  drop();
}

export const show = () => editor.focus();

editor.value = draft.text;
display("");
listDrafts();
drafts.onfocus = listDrafts;
drafts.onchange = () => open(drafts.value);
byId("new-draft").onclick = () => {
  open();
  listDrafts();
  editor.focus();
};
editor.oninput = () => {
  drop();
  isSaved = saveDraft(editor.value);
  if (!isSaved) tell();
  listDrafts();
  timer = setTimeout(ask, PAUSE_MS);
};
editor.onkeydown = (event) => {
  if (event.key === "Escape") drop();
  if (event.key !== "Tab" || event.shiftKey || !suggestion.textContent || !isAtEnd()) return;
  event.preventDefault();
  accept();
};
byId("accept").onclick = accept;
onModelChange(drop);
