// One conversation: its turns, its unsent draft, and the reply that is being made, which goes on while another is shown.
import { events } from "./api.js";
import { fieldsOf, ofKind, previewOf } from "./files.js";
import { newId, ofTab, outbox } from "./storage.js";

export const drafts = ofTab("chat");

const changes = new EventTarget();
export const onChange = (listener) => changes.addEventListener("change", listener);
export const changed = () => changes.dispatchEvent(new Event("change"));

// A turn is { id, messages, reply, finish }, with the `done` event if this tab got it.
function turnsOf({ history, replies }) {
  let start = history.findIndex(({ role }) => role !== "system");
  return replies.map(({ turn_id: id, index, finish_reason: finish }) => {
    const messages = history.slice(start, index);
    start = index + 1;
    return { id, messages, reply: { reasoning: "", ...history[index] }, finish };
  });
}

function askedWith(text, files) {
  const documents = files.filter((file) => !ofKind([file], "image").length).map(({ name }) => name);
  return [{ role: "user", content: text, images: ofKind(files, "image").map(previewOf), documents }];
}

function reworded(messages, text) {
  const last = messages.findLast(({ role }) => role === "user");
  return messages.map((one) => (one === last && text !== undefined ? { ...one, content: text } : one));
}

export class Conversation {
  stored = null; // its entry in the service's list
  turns = null; // until they are read
  system = "";
  running = null; // the reply's AbortController
  unconfirmed = null; // the question in the outbox
  touchedAt = 0;
  error = "";
  version = 0; // rises with each change, so that a history which was read before it is not shown

  constructor(id) {
    this.id = id;
    this.draft = { text: "", system: null, ...drafts.get(id), files: [] }; // a system prompt of null is unchanged
  }

  get title() {
    const first = this.turns?.[0]?.messages[0];
    const unsent = first?.content || first?.documents?.[0] || this.unconfirmed?.text || this.draft.text;
    return this.stored?.title || unsent.slice(0, 80) || "Untitled";
  }

  get systemPrompt() {
    return this.draft.system ?? this.system;
  }

  get hasUnsentWork() {
    return Boolean(this.running || this.unconfirmed || this.draft.text || this.draft.files.length);
  }

  setDraft(parts) {
    const { text, system } = Object.assign(this.draft, parts);
    drafts.set(this.id, text || system !== null ? { text, system } : null);
    changed();
  }

  // A person's own change. The question in the outbox is then no longer the one in the draft.
  edit(parts) {
    if (this.unconfirmed?.isInDraft) this.#confirm();
    this.setDraft(parts);
  }

  forget() {
    this.running?.abort();
    this.version += 1;
    this.#confirm();
    Object.assign(this, { stored: null, turns: [], system: "", error: "", isDeleted: true });
    this.setDraft({ text: "", files: [], system: null });
  }

  // Takes what the service has. With `isFinal` false, it waits for a stopped turn that this tab still shows.
  adopt(history, isFinal) {
    const turns = history ? turnsOf(history) : [];
    const has = (list) => list?.some(({ id }) => id === this.unconfirmed?.turnId);
    if (!isFinal && has(this.turns) && !has(turns)) return;
    const before = new Map(this.turns?.map((turn) => [turn.id, turn]));
    const opening = history?.history.slice(0, history.history.findIndex(({ role }) => role !== "system")) ?? [];
    this.turns = turns.map((turn) => ({ done: before.get(turn.id)?.done, ...turn }));
    this.system = opening.map(({ content }) => content).join("\n");
    if (this.draft.system === this.system && history) this.setDraft({ system: null });
    if (has(turns)) this.#takeOutOfDraft();
    else this.#returnToDraft(isFinal);
    changed();
  }

  // Sends the draft, or with a `revision` answers a stored turn again. True if the page now shows what was stored.
  async ask(options, revision) {
    const { text, files } = revision ? { text: revision.question ?? "", files: [] } : this.draft;
    // The same question keeps its id, so that it is not answered twice if it was stored after all.
    const turnId = (!revision && this.unconfirmed?.isInDraft && this.unconfirmed.turnId) || newId();
    const [before, system] = [this.turns, this.draft.system];
    const kept = before.slice(0, revision ? before.findIndex(({ id }) => id === revision.turn_id) : before.length);
    const start = revision?.continue_reply ? before[kept.length].reply : { content: "", reasoning: "" };
    const messages = revision ? reworded(before[kept.length].messages, revision.question) : askedWith(text, files);
    const turn = { id: turnId, messages, reply: { ...start } };
    const unconfirmed = { conversationId: this.id, turnId, text, files, sentAt: Date.now() };
    Object.assign(this, { turns: [...kept, turn], running: new AbortController(), unconfirmed, error: "", isDeleted: false });
    this.touchedAt = Date.now();
    this.version += 1;
    changed();
    try {
      if (!revision) this.draft = { ...this.draft, text: "", files: [] };
      await outbox.put(unconfirmed);
      this.setDraft({}); // only now, or a reload could find the question in neither place
      const prompt = { system_prompt: system, clear_system_prompt: system === "" };
      const question = revision ? { revision } : { message: text, ...(await fieldsOf(files, options.detail)) };
      await this.#stream(turn, { ...options, ...prompt, ...question, session_id: this.id, turn_id: turnId });
      this.system = system ?? this.system;
      if (this.draft.system === system) this.setDraft({ system: null });
      this.#confirm();
      // The service has more to tell if it transcribed a recording, or if another tab added turns.
      return !ofKind(files, "recording").length && turn.done.turn === this.turns.length;
    } catch (error) {
      if (this.isDeleted) return true;
      if (error.name !== "AbortError") this.error = error.message;
      turn.finish = "cancelled";
      if (turn.reply.content === start.content && turn.reply.reasoning === start.reasoning) {
        this.turns = before; // the service keeps no reply that had not begun
        this.#returnToDraft(false);
      }
      return false;
    } finally {
      this.running = null;
      changed();
    }
  }

  async #stream(turn, body) {
    for await (const event of events("chat", body, this.running.signal)) {
      if (event.type === "done") Object.assign(turn, { done: event, finish: event.finish_reason });
      else turn.reply[event.type === "token" ? "content" : "reasoning"] += event.text;
      changed();
    }
  }

  #confirm() {
    if (this.unconfirmed) outbox.remove(this.id);
    this.unconfirmed = null;
  }

  // It stays in the outbox until the person changes it, since a draft's files do not outlast a reload.
  #returnToDraft(isFinal) {
    if (!this.unconfirmed || this.unconfirmed.isInDraft) return;
    const { text, files } = this.unconfirmed;
    if (!(text || files.length)) return isFinal && this.#confirm();
    const other = this.draft.text === text ? "" : this.draft.text;
    if (other || this.draft.files.length) this.#confirm();
    else this.unconfirmed.isInDraft = true;
    this.setDraft({ text: [text, other].filter(Boolean).join("\n\n"), files: [...files, ...this.draft.files] });
  }

  #takeOutOfDraft() {
    const { isInDraft, text } = this.unconfirmed;
    if (isInDraft || (text && text === this.draft.text)) this.setDraft({ text: "", files: [] });
    this.#confirm();
  }
}
