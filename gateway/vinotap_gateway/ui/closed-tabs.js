// Each tab has its own drafts of messages. One that closes leaves them for the next tab that opens.
import { isLeaving } from "./account.js";
import { allConversations, conversationOf } from "./conversations.js";
import { newId, ofTenant } from "./storage.js";

const left = ofTenant("left");

export function takeOverDrafts() {
  // After a reload the tab finds its own drafts there, and has them already.
  const ownTexts = new Map(allConversations().map(({ id, draft }) => [id, draft.text]));
  for (const name of left.names()) {
    const { id, text, system, edits } = left.get(name);
    const conversation = conversationOf(id);
    const own = conversation.draft;
    conversation.setDraft({ system: own.system ?? system, edits: { ...edits, ...own.edits } });
    if (text !== ownTexts.get(id)) conversation.addToDraft({ text });
    left.set(name, null);
  }
}

addEventListener("pagehide", () => {
  for (const { id, draft } of isLeaving ? [] : allConversations()) {
    const { text, system, edits } = draft;
    // The system prompt of a conversation that was never begun would stick to the next one.
    if (text || Object.keys(edits).length || (id && system !== null)) left.set(newId(), { id, text, system, edits });
  }
});
addEventListener("pageshow", ({ persisted }) => persisted && takeOverDrafts());
