// Signing in and out. Either reloads every tab, so that nothing of one tenant stays in a page for the next.
import { api, call, patience } from "./api.js";
import { byId } from "./dom.js";
import { key, remembered, tenant } from "./storage.js";

const [form, problem] = ["login", "login-error"].map(byId);

function flawOf(candidate) {
  const [character] = candidate.match(/[^!-~]/u) ?? [];
  const code = character?.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return character ? `The key has the character \u201c${character}\u201d (U+${code}), which no key has. Paste it again.` : "";
}

export let needsKey = false;
export let isLeaving = false; // nothing may hold the reload up

function askForKey(why) {
  if (needsKey) return;
  needsKey = true;
  problem.textContent = why;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  dispatchEvent(new Event("hashchange"));
}

function reload() {
  isLeaving = true;
  location.reload();
}

function become(newKey, newTenant) {
  if (newKey !== key && remembered.get("draft")) remembered.set("draftIsAnothers", true); // see drafts.js
  remembered.set("tenant", newTenant);
  if (!remembered.set("key", newKey)) throw new Error("This browser does not let the page keep a key. Allow site data.");
  reload();
}

// True once the page shows the right tenant's work. The operator may have given the key to another since.
export async function confirmTenant() {
  const answer = await call("tenant", { signal: patience() }).catch(() => null);
  if (answer && answer.tenant !== tenant) become(key || null, answer.tenant);
  return answer !== null && answer.tenant === tenant;
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const candidate = form.key.value.trim();
  problem.textContent = candidate ? flawOf(candidate) : "Enter a key.";
  if (problem.textContent) return;
  try {
    become(candidate, (await call("tenant", { as: candidate, signal: patience() })).tenant);
  } catch (error) {
    problem.textContent = error.status === 401 ? "The server does not know that key." : error.message;
    form.key.select();
  }
};
byId("sign-out").hidden = !key;
byId("sign-out").onclick = () => {
  history.replaceState(null, "", "#chat");
  become(null, null);
};
api.addEventListener("unauthorized", () => askForKey(key && "The server no longer takes the saved key."));
addEventListener("storage", () => remembered.get("key", "") !== key && reload());
if (flawOf(key)) askForKey(flawOf(key));
