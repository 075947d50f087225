// Shows the view that the address names, and watches the server's health.
import { confirmTenant, needsKey } from "./account.js";
import { patience } from "./api.js";
import * as chat from "./chat.js";
import * as compare from "./compare.js";
import { byId, setText, sleep } from "./dom.js";
import { updateModels } from "./models.js";
import * as status from "./status.js";
import { tenant } from "./storage.js";
import * as write from "./write.js";

const VIEWS = { chat, write, compare, status };
const GONE = { status: "unavailable", detail: "The server does not answer." };

function route() {
  const [wanted, query] = location.hash.slice(1).split("?");
  const view = Object.hasOwn(VIEWS, wanted) ? wanted : "chat";
  const isOpen = !needsKey && tenant !== undefined;
  for (const name of Object.keys(VIEWS)) {
    byId(`${name}-view`).hidden = !isOpen || name !== view;
    byId(`${name}-link`).ariaCurrent = name === view ? "page" : null;
  }
  byId("views").hidden = byId("model-choice").hidden = !isOpen;
  byId("login-view").hidden = !needsKey;
  document.title = "vinotap";
  if (needsKey) byId("login").key.focus();
  if (isOpen) VIEWS[view].show(new URLSearchParams(query));
}

async function watch() {
  for (let isConnected = null; ; await sleep(isConnected ? 2000 : 1000)) {
    if (document.hidden && isConnected) continue;
    const health = await fetch("health", { signal: patience() }).then((response) => response.json()).catch(() => GONE);
    const isUp = health.status === "ok";
    byId("notice").hidden = isUp;
    setText(byId("notice"), health.status === "loading" ? `The model is loading. ${health.detail}\u2026` : (health.detail ?? ""));
    const wasConnected = isConnected;
    const answers = isUp || health.status === "loading";
    isConnected = answers && !needsKey && (wasConnected || (await confirmTenant()));
    updateModels(health, isConnected && isUp);
    const hasChanged = wasConnected !== null && isConnected !== wasConnected;
    if (!needsKey && tenant !== undefined) chat.keepUp(hasChanged, hasChanged && isConnected);
  }
}

addEventListener("hashchange", route);
route();
watch();
