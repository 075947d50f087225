// Text only ever enters the page as a text node. The one exception is in markdown.js.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const button = (label, onclick, className = "plain") => element("button", { type: "button", className, onclick }, label);

export function table(head, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, ...[cell].flat())));
  return element("table", {}, ...(head.length ? [row("th", head)] : []), ...rows.map((cells) => row("td", cells)));
}

// Unlike setting textContent, this leaves a selection alone, and makes a screen reader say nothing twice.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Unlike replaceChildren, this leaves the nodes that stay in place, so that they keep the focus and the selection.
export function setChildren(parent, nodes) {
  const kept = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!kept.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

// Shows one of two buttons that share a place, such as Send and Stop. If the other had the focus, `heir` gets it.
export function swap(hidden, shown, heir = shown) {
  const hadFocus = document.activeElement === hidden;
  [hidden.hidden, shown.hidden] = [true, false];
  if (hadFocus) heir.focus();
}

export const isEnter = (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing;

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
