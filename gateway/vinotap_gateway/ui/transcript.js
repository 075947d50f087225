// The messages of the conversation that is open, with the buttons that copy and revise them.
import { copyButton } from "./clipboard.js";
import { changed, questionOf } from "./conversation.js";
import { button, byId, element, isEnter, setChildren, setText } from "./dom.js";
import { counted, dotted, rounded } from "./format.js";
import { Markdown } from "./markdown.js";
import { isLoading, modelNames } from "./models.js";

const NEAR_THE_END_PX = 60;
const TURNS_A_STEP = 20;
const STEP_MS = 50;
const ENDINGS = { length: "Cut off at the token limit.", cancelled: "Stopped." };

const [scroller, messages] = ["scroller", "messages"].map(byId);
let views = new Map(); // by turn id
let [shown, firstShown, nextStep] = [null, 0, null]; // the conversation, and where the page begins it
let [isFollowing, lastTop] = [true, 0];

function noteOn({ done, finish, reply }) {
  if (!finish) return isLoading() && !reply.content ? "The model is loading\u2026" : "";
  if (!done) return ENDINGS[finish] ?? "";
  return dotted(
    modelNames().length > 1 && done.model,
    counted(done.total_tokens, "token"),
    done.tps && `${rounded(done.tps)} a second`,
    `first after ${rounded(done.ttft_ms)} ms`,
    done.dropped_turns && `the first ${counted(done.dropped_turns, "turn")} did not fit the context`,
    ...(done.warnings ?? []),
    ENDINGS[finish],
  );
}

export function bubbleOf({ role, content, images = [], documents = [] }) {
  return element(
    "article",
    { className: role === "user" ? "user" : "other", ariaLabel: role === "user" ? "You" : role },
    ...images.map((src) => element("img", { src, alt: "An attached image", loading: "lazy" })),
    ...documents.map((name) => element("div", { className: "file" }, name || "An attached document")),
    element("p", { dir: "auto" }, content),
  );
}

class TurnView {
  node = element("div", { className: "turn" });
  #markdown = new Markdown();
  #thought = element("div", { dir: "auto" });
  #reasoning = element("details", {}, element("summary", {}, "Reasoning"), this.#thought);
  #note = element("span", { className: "note quiet" });
  #asked = element("div", { className: "asked" });
  #edit = button("Edit", () => this.#startEditing(), "plain revise");
  #continue = button("Continue", () => this.revise({ continue_reply: true }), "plain revise");
  #reply = element(
    "article",
    { className: "assistant", ariaLabel: "Reply" },
    this.#reasoning,
    this.#markdown.node,
    element(
      "div",
      { className: "actions" },
      this.#continue,
      copyButton("Copy", () => this.turn.reply.content),
      button("Regenerate", () => this.revise({}), "plain revise"),
      this.#note,
    ),
  );
  #box = null; // while the question is edited
  #shown = [];

  constructor(conversation, revise) {
    this.conversation = conversation;
    this.node.append(this.#asked, this.#reply);
    this.revise = (change) => revise(this.turn, change);
  }

  update(turn, isLast) {
    const { messages, reply, finish, done } = turn;
    const edit = this.conversation.draft.edits[turn.id];
    const showing = [messages, edit === undefined, reply.content, reply.reasoning, finish, done, isLast, !finish && isLoading()];
    const isReworded = messages !== this.#shown[0];
    this.turn = turn;
    if (showing.every((value, index) => value === this.#shown[index])) return;
    this.#shown = showing;
    if (edit !== undefined) this.#box ??= this.#showEditor(edit);
    else if (isReworded || this.#box) this.#showQuestion();
    this.#markdown.set(reply.content);
    setText(this.#thought, reply.reasoning);
    setText(this.#note, noteOn(turn));
    this.#reasoning.hidden = !reply.reasoning;
    this.#continue.hidden = !(isLast && finish in ENDINGS);
    this.#reply.classList.toggle("waiting", !finish);
  }

  dispose() {
    this.#markdown.dispose();
  }

  #showQuestion() {
    this.#box = null;
    setChildren(this.#asked, [...this.turn.messages.map(bubbleOf), ...(questionOf(this.turn) ? [this.#edit] : [])]);
  }

  #startEditing() {
    const { content } = questionOf(this.turn);
    this.conversation.setEdit(this.turn.id, content);
    (this.#box = this.#showEditor(content)).focus();
  }

  #showEditor(value) {
    const box = element("textarea", { value, rows: 3, dir: "auto", ariaLabel: "Edit your message" });
    const { images = [], documents = [] } = questionOf(this.turn);
    const resend = () => {
      box.setCustomValidity(box.value.trim() || images.length || documents.length ? "" : "Write a message.");
      if (box.reportValidity()) this.revise({ question: box.value });
    };
    const cancel = () => {
      this.conversation.setEdit(this.turn.id, null);
      this.#showQuestion();
      this.#edit.focus();
    };
    box.oninput = () => this.conversation.setEdit(this.turn.id, box.value);
    box.onkeydown = (event) => {
      if (event.key === "Escape") {
        event.stopPropagation(); // or it would also stop a reply
        cancel();
      }
      if (!isEnter(event)) return;
      event.preventDefault();
      resend();
    };
    const buttons = [button("Cancel", cancel, ""), button("Resend", resend, "primary revise")];
    this.#asked.replaceChildren(box, element("div", { className: "bar" }, ...buttons));
    return box;
  }
}

// A long conversation opens with its last turns. The others follow in steps, since their layout takes a while.
function turnsToShow(conversation) {
  if (conversation !== shown) [shown, firstShown] = [conversation, Infinity];
  if (!conversation.turns) return [];
  firstShown = Math.max(Math.min(firstShown, conversation.turns.length - TURNS_A_STEP), 0);
  if (firstShown) {
    nextStep ??= setTimeout(() => {
      [nextStep, firstShown] = [null, firstShown - TURNS_A_STEP];
      changed();
    }, STEP_MS);
  }
  return conversation.turns.slice(firstShown);
}

export function drawTranscript(conversation, revise) {
  const [turns, before] = [turnsToShow(conversation), views];
  views = new Map(turns.map(({ id }) => `${conversation.id}/${id}`).map((id) => [id, before.get(id) ?? new TurnView(conversation, revise)]));
  for (const [id, view] of before) if (!views.has(id)) view.dispose();
  const ordered = [...views.values()];
  ordered.forEach((view, index) => view.update(turns[index], index === turns.length - 1));
  setChildren(messages, ordered.map(({ node }) => node));
  if (scroller.ariaBusy !== String(Boolean(conversation.running))) scroller.ariaBusy = Boolean(conversation.running);
  byId("system").hidden = !conversation.systemPrompt;
  setText(byId("system").lastElementChild, conversation.systemPrompt);
}

export function scrollToEnd() {
  isFollowing = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

// The view follows a growing reply until the person scrolls up.
scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollTop < lastTop) isFollowing = scrollHeight - scrollTop - clientHeight < 2;
  else isFollowing ||= scrollHeight - scrollTop - clientHeight < NEAR_THE_END_PX;
  lastTop = scrollTop;
};
const growth = new ResizeObserver(() => isFollowing && scrollToEnd());
for (const node of [messages, byId("unanswered"), scroller]) growth.observe(node);
