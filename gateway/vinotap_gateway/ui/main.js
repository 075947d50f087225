import * as chat from "./chat.js";
import * as compare from "./compare.js";
import { byId, remembered } from "./dom.js";
import { updateModels } from "./models.js";
import * as status from "./status.js";
import * as write from "./write.js";

const VIEWS = { chat, write, compare, status };
const current = () => (Object.hasOwn(VIEWS, location.hash.slice(1)) ? location.hash.slice(1) : "chat");

let introduced = false;

function route() {
  for (const name of Object.keys(VIEWS)) {
    byId(`${name}-view`).hidden = name !== current();
    document.querySelector(`nav [href="#${name}"]`).ariaCurrent = name === current() ? "page" : null;
  }
  VIEWS[current()].show();
}

async function watch() {
  const gone = { status: "unavailable", detail: "The server does not answer." };
  const health = await fetch("health").then((response) => response.json()).catch(() => gone);
  byId("notice").hidden = health.status === "ok";
  byId("notice").textContent = health.status === "loading" ? `The model is loading. ${health.detail}\u2026` : health.detail;
  updateModels(health);
  if (health.status === "ok" && !introduced && byId("login").hidden) {
    introduced = await chat.serverIsReady().then(() => true, () => false);
  }
  if (health.status === "ok" && introduced) chat.adaptToModel();
  const watching = current() === "status" && !document.hidden;
  if (watching) await status.show();
  setTimeout(watch, watching || health.status !== "ok" || !introduced ? 1000 : 3000);
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  remembered.set("key", event.target.key.value.trim());
  location.reload();
};
addEventListener("hashchange", route);
route();
watch();
