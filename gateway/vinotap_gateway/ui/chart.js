import { element } from "./dom.js";

const LEAST_BARS = 20; // so that the first few replies do not get huge bars

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// A bar for each value, from 0 to `peak`, and a gap for null. `format` gives a value with its unit.
export function barChart(title, values, format, peak = Math.max(...values)) {
  const width = Math.max(values.length, LEAST_BARS);
  const bars = values.map((value, index) => {
    if (value === null) return "";
    const height = Math.max((100 * value) / (peak || 1), 2);
    const place = { x: width - values.length + index, y: 100 - height, width: 0.8, height };
    return shape("rect", place, shape("title", {}, format(value)));
  });
  const sorted = values.filter((value) => value !== null).sort((a, b) => a - b);
  const middle = (sorted.length - 1) / 2;
  const median = sorted.length ? format((sorted[Math.floor(middle)] + sorted[Math.ceil(middle)]) / 2) : "\u2013";
  return element(
    "figure",
    {},
    element("figcaption", {}, title, element("span", { className: "quiet" }, `0 to ${format(peak)}`)),
    shape("svg", { viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none", "aria-hidden": true }, ...bars),
    element("div", {}, element("b", {}, median), element("span", { className: "quiet" }, " median")),
  );
}
