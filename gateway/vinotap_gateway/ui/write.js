import { openSocket } from "./api.js";
import { byId, remembered } from "./dom.js";
import { chosenModel, onModelChange } from "./models.js";

const [editor, suggestion, note] = ["editor", "suggestion", "write-note"].map(byId);
const PAUSE_MS = 80;

let socket, timer;
let newest = 0;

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
    socket.onerror = () => (note.textContent = "Suggestions are not available now.");
    socket.onmessage = ({ data }) => {
      const answer = JSON.parse(data);
      note.textContent = answer.error ?? "";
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

export const show = () => editor.focus();

editor.value = remembered.get("draft", "");
display("");
editor.oninput = () => {
  drop();
  remembered.set("draft", editor.value);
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
