// The gateway's public routes. Paths are relative, so the page also works under a proxy's prefix.
import { byId, remembered } from "./dom.js";

export async function call(path, body, signal) {
  const key = remembered.get("key", "");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  if (response.ok) return response;
  if (response.status === 401) byId("login").hidden = false;
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? error ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const get = async (path) => (await call(path)).json();

export async function* events(path, body, signal) {
  const reader = (await call(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error || event.type === "error") throw new Error((event.error ?? event).message);
      yield event;
    }
  }
  throw new Error("The connection broke before the reply was complete.");
}

export function openSocket(path) {
  const key = btoa(remembered.get("key", "")).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
  return new WebSocket(new URL(path, location).href.replace("http", "ws"), ["vinotap", ...(key && [`bearer.${key}`])]);
}
