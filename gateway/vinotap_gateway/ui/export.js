// Saves a conversation as a file.
import { historyOf } from "./conversations.js";
import { element } from "./dom.js";

function asMarkdown({ title, history }) {
  const section = ({ role, content, reasoning, images = [], documents = [] }) => [
    `## ${role[0].toUpperCase()}${role.slice(1)}`,
    ...images.map((uri) => `![An attached image](${uri})`),
    ...documents.map((name) => `Attached: ${name || "a document"}`),
    reasoning?.replace(/^/gm, "> "),
    content,
  ];
  return `${[`# ${title.replace(/\s+/g, " ")}`, ...history.flatMap(section)].filter(Boolean).join("\n\n")}\n`;
}

const FORMATS = { md: asMarkdown, json: (history) => JSON.stringify(history, null, 2) };

export async function download(conversation, extension) {
  const href = URL.createObjectURL(new Blob([FORMATS[extension](await historyOf(conversation))]));
  const name = conversation.title.replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim() || "conversation";
  element("a", { href, download: `${name}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
