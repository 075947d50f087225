import { button, sleep } from "./dom.js";

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page has no navigator.clipboard over plain HTTP from another machine, which is how many teams serve it.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  removeEventListener("copy", fill);
  if (!copied) throw new Error("The browser refused.");
}

export function copyButton(label, readText) {
  const node = button(label, async () => {
    node.textContent = await copy(readText()).then(() => "Copied", () => "The browser refused to copy");
    await sleep(1500);
    node.textContent = label;
  });
  return node;
}
