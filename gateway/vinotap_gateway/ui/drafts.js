// The texts of the Write view. A tab saves over a draft only if no other tab has changed it, and else makes a copy.
import { newId, ofTab, ofTenant, remembered, tenant } from "./storage.js";

const [saved, tab] = [ofTenant("drafts"), ofTab("view")];

// The first release kept one text, for whoever was signed in. It is theirs only if their key still works.
const released = tenant !== undefined && !remembered.get("draftIsAnothers") && remembered.get("draft", "");
if (released && saved.set(newId(), { text: released, savedAt: Date.now() })) remembered.set("draft", null);

export const allDrafts = () =>
  saved.names().map((id) => ({ id, ...saved.get(id) })).sort((a, b) => b.savedAt - a.savedAt);

// The one that this tab has open, as this tab last saw it.
export let draft = tab.get("draft") ?? allDrafts()[0] ?? { id: newId(), text: "" };

export function openDraft(id = newId()) {
  draft = { id, text: saved.get(id)?.text ?? "" };
  tab.set("draft", draft);
}

// False if the browser has no room for it.
export function saveDraft(text) {
  const isOwn = (saved.get(draft.id)?.text ?? draft.text) === draft.text;
  const id = isOwn ? draft.id : newId();
  if (!saved.set(id, text ? { text, savedAt: Date.now() } : null)) return false;
  openDraft(id);
  return true;
}

if (draft.text && saved.get(draft.id)?.text !== draft.text) saveDraft(draft.text); // another tab has changed it since
