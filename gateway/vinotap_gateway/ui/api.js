// The gateway's routes. Paths are relative, so the page also works under a proxy's prefix.
import { key } from "./storage.js";

const PATIENCE_MS = 8000; // the gateway waits for a silent service for up to 6 s

export const api = new EventTarget(); // tells of "unauthorized"

export const patience = () => AbortSignal.timeout(PATIENCE_MS);

// Browsers report a broken connection in words of their own, such as "Failed to fetch".
const inWords = (message) => (error) => {
  throw error.name === "AbortError" ? error : new Error(message);
};

// For a service that is down, the gateway quotes gRPC, whose words are for an operator.
const messageOf = ({ code, message }) => (code === "unavailable" ? "The service does not answer." : message);

async function request(path, { body, signal, as = key } = {}) {
  const headers = { "Content-Type": "application/json", ...(as && { Authorization: `Bearer ${as}` }) };
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body, wellFormed), headers, signal };
  const response = await fetch(path, options).catch(inWords("The server does not answer."));
  if (response.ok) return response;
  if (response.status === 401 && as === key) api.dispatchEvent(new Event("unauthorized"));
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ? messageOf(error) : `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

// Half of an emoji, as a cut can leave it, would make the whole body invalid.
const wellFormed = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);

export async function call(path, options) {
  return (await request(path, options)).json().catch(inWords("The server's answer broke off."));
}

export async function* events(path, body, signal) {
  const broken = "The connection broke before the reply was complete.";
  const reader = (await request(path, { body, signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read().catch(inWords(broken))).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error || event.type === "error") throw new Error(messageOf(event.error ?? event));
      yield event;
    }
  }
  throw new Error(broken);
}

export function openSocket(path) {
  const encoded = btoa(key).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
  return new WebSocket(new URL(path, location).href.replace("http", "ws"), ["vinotap", ...(key && [`bearer.${encoded}`])]);
}
