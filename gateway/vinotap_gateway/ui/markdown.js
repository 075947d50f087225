// Shows a reply as Markdown, which the gateway renders. Text appears at once, and its formatting follows.
import { call, patience } from "./api.js";
import { copyButton } from "./clipboard.js";
import { byId, element, setChildren, sleep } from "./dom.js";

const LEAST_PAUSE_MS = 150;
const PAUSE_FACTOR = 8; // times the last request's duration, so that a long reply takes little CPU from the model

// Only what is near the screen is rendered, so a long conversation opens as quickly as a short one.
const nearness = new IntersectionObserver(
  (entries) => entries.forEach(({ target, isIntersecting }) => target.markdown.setNear(isIntersecting)),
  { root: byId("scroller"), rootMargin: "200% 0px" },
);

function decorated(block) {
  const holder = element("div", { className: "block" }, block);
  for (const wide of holder.querySelectorAll("pre, table")) wide.tabIndex = 0; // so that a keyboard can scroll it
  for (const link of holder.querySelectorAll("a:empty")) link.append(link.href);
  for (const pre of holder.querySelectorAll("pre")) {
    const language = pre.firstElementChild.className.replace("language-", "");
    const copy = copyButton("Copy code", () => pre.textContent.replace(/\n$/, ""));
    const frame = element("div", { className: "code" }, element("div", { className: "bar quiet" }, language, copy));
    pre.replaceWith(frame);
    frame.append(pre);
  }
  return holder;
}

export class Markdown {
  node = element("div", { className: "body", dir: "auto", markdown: this });
  #text = "";
  #rendered = ""; // the start of the text, as far as #blocks show it
  #blocks = [];
  #rest = element("span", { className: "unformatted" });
  #isNear = false;
  #isBusy = false;

  constructor() {
    nearness.observe(this.node);
  }

  set(text) {
    if (text === this.#text) return;
    if (!text.startsWith(this.#rendered)) [this.#rendered, this.#blocks] = ["", []];
    this.#text = text;
    this.#draw();
    this.#render();
  }

  setNear(isNear) {
    this.#isNear = isNear;
    this.#render();
  }

  dispose() {
    nearness.unobserve(this.node);
    this.#isNear = false;
  }

  #draw() {
    // The parser drops the spaces that a text ends with, and the next word needs them.
    const from = this.#rendered.trimEnd().length;
    this.#rest.textContent = this.#text === this.#rendered ? "" : this.#text.slice(from);
    this.#rest.remove();
    setChildren(this.node, this.#blocks.map(({ node }) => node));
    const last = this.#blocks.at(-1)?.node.querySelectorAll("p, li, td, pre, h1, h2, h3, h4");
    if (this.#rest.textContent) ([...(last ?? [])].at(-1) ?? this.node).append(this.#rest);
  }

  async #render() {
    if (this.#isBusy || !this.#isNear || this.#text === this.#rendered) return;
    const [text, began] = [this.#text, performance.now()];
    this.#isBusy = true;
    const { html } = await call("markdown", { body: { text }, signal: patience() }).catch(() => ({}));
    if (typeof html === "string" && this.#text.startsWith(text)) this.#adopt(text, html);
    await sleep(Math.max(LEAST_PAUSE_MS, Math.min(PAUSE_FACTOR * (performance.now() - began), 2000)));
    this.#isBusy = false;
    if (text !== this.#text) this.#render(); // after a failure it stays plain, until it changes or comes near again
  }

  #adopt(text, html) {
    // The gateway has escaped all of the text's own markup, and the page's security policy would let none of it run.
    const { content } = element("template", { innerHTML: html });
    this.#blocks = [...content.children].map((block, index) => {
      const [source, old] = [block.outerHTML, this.#blocks[index]];
      return source === old?.source ? old : { source, node: decorated(block) };
    });
    this.#rendered = text;
    this.#draw();
  }
}
