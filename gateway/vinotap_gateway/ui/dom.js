// Text only ever enters the page as a text node.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function table(head, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, ...[cell].flat())));
  return element("table", {}, row("th", head), ...rows.map((cells) => row("td", cells)));
}

export const rounded = (value, digits = 0) => (value == null ? "\u2013" : value.toFixed(digits));

// Storage can be full or forbidden, and the page works without it.
export const remembered = {
  get(name, fallback) {
    try {
      return JSON.parse(localStorage.getItem(`vinotap.${name}`)) ?? fallback;
    } catch {
      return fallback;
    }
  },
  set(name, value) {
    try {
      localStorage.setItem(`vinotap.${name}`, JSON.stringify(value));
    } catch {}
  },
};
