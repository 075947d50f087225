const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60], ["second", 1]];

export const rounded = (value, digits = 0) =>
  value?.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits }) ?? "\u2013";

export const percent = (share) => `${rounded(100 * share)}%`;

export const counted = (count, one, many = `${one}s`) => `${rounded(count)} ${count === 1 ? one : many}`;

export const dotted = (...parts) => parts.filter(Boolean).join(" \u00b7 ");

// "in 3 days", or for a negative time "3 days ago".
export function relative(seconds) {
  const [unit, length] = UNITS.find(([, length]) => Math.abs(seconds) >= length) ?? UNITS.at(-1);
  return new Intl.RelativeTimeFormat("en").format(Math.round(seconds / length), unit);
}
