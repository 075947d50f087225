// Files for the next message: chosen, pasted, dropped or recorded.
import { changed } from "./conversation.js";
import { button, byId, element } from "./dom.js";
import { kindOf, previewOf } from "./files.js";
import { abilities, chosenModel } from "./models.js";

const [picker, record] = ["files", "record"].map(byId);
let current, shown, recorder;

function objectionTo(file) {
  const kind = kindOf(file);
  if (!file.size) return `${file.name} is empty.`;
  if (kind === "image" && abilities?.vision === false) return `${file.name} was not attached: ${chosenModel()} takes no images.`;
  if (kind === "recording" && abilities?.audio === false) return `${file.name} was not attached: this server has no speech model.`;
  return "";
}

function attach(files, conversation = current) {
  if (!files.length) return;
  conversation.error = [...files].map(objectionTo).filter(Boolean).join(" ");
  conversation.setDraft({ files: [...conversation.draft.files, ...[...files].filter((file) => !objectionTo(file))] });
}

function chipOf(file) {
  const remove = button("\u00d7", () => {
    current.setDraft({ files: current.draft.files.filter((other) => other !== file) });
    byId("question").focus();
  });
  remove.ariaLabel = `Remove ${file.name}`;
  const preview = kindOf(file) === "image" ? [element("img", { src: previewOf(file), alt: "" })] : [];
  return element("li", {}, ...preview, element("span", {}, file.name), remove);
}

export function drawAttachments(conversation) {
  current = conversation;
  if (shown !== current.draft.files) byId("attachments").replaceChildren(...(shown = current.draft.files).map(chipOf));
  // Browsers offer the microphone only over HTTPS and on localhost.
  record.hidden = !recorder && !(abilities?.audio && navigator.mediaDevices);
}

export const isRecording = () => Boolean(recorder);

async function recordVoiceNote(conversation) {
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
  try {
    recorder = new MediaRecorder(microphone);
    record.textContent = "End the recording";
    changed();
    const { data } = await new Promise((resolve) => Object.assign(recorder, { ondataavailable: resolve }).start());
    attach([new File([data], "Voice note", { type: data.type })], conversation);
  } finally {
    for (const track of microphone.getTracks()) track.stop();
    [recorder, record.textContent] = [null, "Record"];
  }
}

record.onclick = () => {
  if (recorder) return recorder.stop();
  recordVoiceNote(current).catch((error) => {
    current.error = `The microphone cannot be used: ${error.message}`;
    changed();
  });
};
byId("attach").onclick = () => picker.click();
picker.onchange = () => {
  attach(picker.files);
  picker.value = "";
};
byId("question").onpaste = ({ clipboardData: { files, types } }) => {
  // Word and Excel add a picture of the text that was copied.
  if (!(types.includes("text/plain") && types.includes("text/html"))) attach(files);
};
byId("chat-view").ondragover = (event) => event.preventDefault();
byId("chat-view").ondrop = (event) => {
  if (event.dataTransfer.files.length) event.preventDefault();
  attach(event.dataTransfer.files);
};
