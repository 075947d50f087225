// One conversation: its turns, its unsent draft, and the reply that is being made, which goes on while another is shown.
import { events } from "./api.js";
import { fieldsOf, kindOf, ofKind, previewOf } from "./files.js";
import { newId, ofTab, outbox } from "./storage.js";

const drafts = ofTab("chat");
const NO_DRAFT = { text: "", system: null, edits: {} }; // a system prompt of null is unchanged; edits are by turn id

export const idsOfDrafts = () => drafts.names();

const changes = new EventTarget();
export const onChange = (listener) => changes.addEventListener("change", listener);
export const changed = () => changes.dispatchEvent(new Event("change"));

export const questionOf = ({ messages }) => messages.findLast(({ role }) => role === "user");

export function messageOf({ text, files }) {
  const documents = files.filter((file) => kindOf(file) !== "image").map(({ name }) => name);
  return { role: "user", content: text, images: ofKind(files, "image").map(previewOf), documents };
}

// A turn is { id, messages, reply, finish }, with the `done` event if this tab got it.
function parse({ history, replies }) {
  let start = history.findIndex(({ role }) => role !== "system");
  const system = history.slice(0, start).map(({ content }) => content).join("\n");
  const turns = replies.map(({ turn_id: id, index, finish_reason: finish }) => {
    const messages = history.slice(start, index);
    start = index + 1;
    return { id, messages, reply: { reasoning: "", ...history[index] }, finish };
  });
  return { system, turns };
}

const hasTurn = (turns, id) => Boolean(turns?.some((turn) => turn.id === id));

export class Conversation {
  stored = null; // its entry in the service's list
  turns = null; // until they are read
  system = "";
  running = null; // the reply's AbortController
  unconfirmed = []; // its part of the outbox; a revision is there too, with no text or files
  touchedAt = 0;
  error = "";
  version = 0; // rises with each change, so that a history which was read before it is not shown

  constructor(id) {
    this.id = id;
    this.draft = { ...drafts.get(id, NO_DRAFT), files: [] };
  }

  get title() {
    const first = this.turns?.[0]?.messages[0];
    const unsent = first?.content || first?.documents?.[0] || this.unconfirmed[0]?.text || this.draft.text;
    return this.stored?.title || unsent.slice(0, 80) || "Untitled";
  }

  get systemPrompt() {
    return this.draft.system ?? this.system;
  }

  get unanswered() {
    return this.unconfirmed.filter(({ turnId, text, files }) => (text || files.length) && !hasTurn(this.turns, turnId));
  }

  get hasUnsentWork() {
    return Boolean(this.running || this.unconfirmed.length || this.draft.text || this.draft.files.length);
  }

  setDraft(parts) {
    const { files, ...kept } = (this.draft = { ...this.draft, ...parts });
    drafts.set(this.id, kept.text || kept.system !== null || Object.keys(kept.edits).length ? kept : null);
    changed();
  }

  // Null ends the editing of that turn.
  setEdit(turnId, text) {
    const { [turnId]: _, ...others } = this.draft.edits;
    this.setDraft({ edits: text === null ? others : { ...others, [turnId]: text } });
  }

  takeDraft() {
    const { draft } = this;
    this.setDraft({ ...NO_DRAFT, files: [] });
    return draft;
  }

  addToDraft({ text, files = [] }) {
    this.setDraft({ text: [text, this.draft.text].filter(Boolean).join("\n\n"), files: [...files, ...this.draft.files] });
  }

  // Takes questions out of the outbox: those that `isSettled` by their turn's id.
  settle(isSettled) {
    for (const { turnId } of this.unconfirmed.filter(({ turnId }) => isSettled(turnId))) outbox.remove(turnId);
    this.unconfirmed = this.unconfirmed.filter(({ turnId }) => !isSettled(turnId));
    changed();
  }

  forget() {
    this.running?.abort();
    this.version += 1;
    this.settle(() => true);
    Object.assign(this, { stored: null, turns: [], system: "", error: "", isDeleted: true });
    this.takeDraft();
  }

  // Takes what the service has. Unless this try `isFinal`, it waits for a stopped turn that this tab still shows.
  adopt(history, isFinal) {
    const { system, turns } = history ? parse(history) : { system: "", turns: [] };
    if (!isFinal && this.unconfirmed.some(({ turnId }) => hasTurn(this.turns, turnId) && !hasTurn(turns, turnId))) return;
    const before = new Map(this.turns?.map((turn) => [turn.id, turn]));
    Object.assign(this, { system, turns: turns.map((turn) => ({ done: before.get(turn.id)?.done, ...turn })) });
    if (history && this.draft.system === system) this.setDraft({ system: null });
    for (const [turnId, text] of Object.entries(this.draft.edits).filter(([id]) => !hasTurn(turns, id))) {
      this.setEdit(turnId, null);
      if (!turns.some((turn) => questionOf(turn)?.content === text)) this.addToDraft({ text }); // its turn is gone
    }
    const waiting = new Set(this.unanswered.map(({ turnId }) => turnId));
    this.settle((turnId) => hasTurn(turns, turnId) || (isFinal && !waiting.has(turnId)));
  }

  // Each of these resolves to true if the page then shows what the service has stored.
  async send(options) {
    const question = { turnId: newId(), text: this.draft.text, files: this.draft.files };
    this.setDraft({ text: "", files: [] });
    return this.resend(options, question);
  }

  // The question keeps its turn's id, so it is not answered twice if it was stored after all.
  resend(options, question) {
    const turn = { id: question.turnId, messages: [messageOf(question)], reply: { content: "", reasoning: "" } };
    return this.#answer(options, question, [...this.turns, turn]);
  }

  revise(options, revision) {
    const index = this.turns.findIndex(({ id }) => id === revision.turn_id);
    const old = this.turns[index];
    // The edits that are open on turns which this removes go to the message box.
    for (const turn of this.turns.slice(revision.question === undefined ? index : index + 1)) {
      const text = this.draft.edits[turn.id];
      if (text === undefined) continue;
      this.setEdit(turn.id, null);
      if (text !== questionOf(turn).content) this.addToDraft({ text });
    }
    const reworded = (one) => (one === questionOf(old) ? { ...one, content: revision.question ?? one.content } : one);
    const reply = revision.continue_reply ? { ...old.reply } : { content: "", reasoning: "" };
    const turn = { id: newId(), messages: old.messages.map(reworded), reply };
    return this.#answer(options, { turnId: turn.id, text: "", files: [] }, [...this.turns.slice(0, index), turn], revision);
  }

  // Shows `turns` while the last of them is answered.
  async #answer(options, { turnId, text, files }, turns, revision) {
    const [before, turn, { system }] = [this.turns, turns.at(-1), this.draft];
    const question = { conversationId: this.id, turnId, text, files, sentAt: Date.now() };
    const isResent = this.unconfirmed.some((one) => one.turnId === turnId);
    let hasBegun = false;
    this.unconfirmed = [...this.unconfirmed.filter((one) => one.turnId !== turnId), question];
    Object.assign(this, { turns, running: new AbortController(), error: "", isDeleted: false, touchedAt: Date.now() });
    this.version += 1;
    changed();
    try {
      await outbox.put(question);
      const asked = revision ? { revision } : { message: text, ...(await fieldsOf(files, options.detail)) };
      const prompt = { system_prompt: system, clear_system_prompt: system === "" };
      const body = { ...options, ...prompt, ...asked, session_id: this.id, turn_id: turnId };
      for await (const event of events("chat", body, this.running.signal)) {
        if (revision && !hasBegun) this.settle((id) => id === revision.turn_id); // the service has found that turn
        hasBegun = true;
        if (event.type === "done") Object.assign(turn, { done: event, finish: event.finish_reason });
        else turn.reply[event.type === "token" ? "content" : "reasoning"] += event.text;
        changed();
      }
      this.system = system ?? this.system;
      if (this.draft.system === system) this.setDraft({ system: null });
      if (revision?.question !== undefined) this.setEdit(revision.turn_id, null);
      this.settle((id) => id === turnId);
      if (turn.done.turn < turns.length) this.error = "Earlier turns had expired or been removed, so the model did not see them.";
      // The service has more to tell if it transcribed a recording, or if another tab added turns.
      return !ofKind(files, "recording").length && turn.done.turn === turns.length;
    } catch (error) {
      if (this.isDeleted) return true;
      const isStopped = error.name === "AbortError";
      const isRegenerated = revision && revision.question === undefined && !revision.continue_reply;
      this.error = isStopped ? "" : error.message;
      turn.finish = "cancelled";
      // The service keeps a stopped reply if it had begun, but never in the place of a whole one to the same question.
      if (!isStopped || !hasBegun || isRegenerated) this.turns = before;
      // Certainly not stored, so it can be changed. Any other question waits in the outbox.
      if (!hasBegun && (error.status || (isStopped && !isResent))) {
        this.settle((id) => id === turnId);
        this.addToDraft(question);
      }
      return false;
    } finally {
      this.running = null;
      changed();
    }
  }
}
