// All of the tenant's conversations, kept in step with the service and with the page's other tabs.
import { call, patience } from "./api.js";
import { changed, Conversation, drafts } from "./conversation.js";
import { sleep } from "./dom.js";
import { outbox, tenant } from "./storage.js";

// The service stores a stopped reply a moment after its connection has closed.
const RETRY_DELAYS_MS = [200, 600, 2000];

const known = new Map();
const tabs = new BroadcastChannel(`vinotap/${tenant}`);
let newestListing;

export const list = { isRead: false, error: "" };

export function conversationOf(id) {
  if (!known.has(id)) known.set(id, new Conversation(id));
  return known.get(id);
}

export const allConversations = () => [...known.values()];

export const historyOf = ({ id }) => call(`chat/history?${new URLSearchParams({ session_id: id })}`);

async function readList() {
  const listed = new Map();
  for (let after = ""; after !== null; ) {
    const page = await call(`chat/sessions?${new URLSearchParams({ limit: 1000, after })}`, { signal: patience() });
    for (const { session_id: id, title, last_active_ago_s: idle, expires_in_s: left } of page.sessions) {
      listed.set(id, { title, activeAt: Date.now() - 1000 * idle, expiresAt: left ? Date.now() + 1000 * left : null });
    }
    after = page.next;
  }
  return listed;
}

// If it fails, the list stays as it was and `list.error` says why.
export function refreshList() {
  const apply = (listed, error = "") => {
    if (listing !== newestListing) return newestListing;
    for (const id of listed ? [...known.keys(), ...listed.keys()] : []) conversationOf(id).stored = listed.get(id) ?? null;
    Object.assign(list, { isRead: list.isRead || !error, error });
    changed();
  };
  const listing = (newestListing = readList().then(apply, (error) => apply(null, error.message)));
  return listing;
}

// Only a listed conversation is asked for, since the service counts one that it does not have as a refusal.
export async function sync(conversation) {
  const version = (conversation.version += 1);
  const isCurrent = () => version === conversation.version && !conversation.running;
  for (const delay of [...RETRY_DELAYS_MS, null]) {
    await Promise.all([restored, refreshList()]);
    if (list.error || !isCurrent()) return;
    try {
      const history = conversation.stored && (await historyOf(conversation));
      if (!isCurrent()) return;
      if (conversation.turns === null) conversation.error = "";
      conversation.adopt(history, delay === null);
    } catch (error) {
      conversation.error = error.message;
      return changed();
    }
    if (!conversation.unconfirmed || delay === null) return;
    await sleep(delay);
    if (!isCurrent()) return;
  }
}

export async function ask(conversation, options, revision) {
  await ((await conversation.ask(options, revision)) ? refreshList() : sync(conversation));
  tabs.postMessage({ id: conversation.id });
}

export async function rename({ id }, title) {
  await call("chat/rename", { body: { session_id: id, title } });
  tabs.postMessage({});
  await refreshList();
}

export async function remove(conversation) {
  conversation.running?.abort();
  await call("chat/reset", { body: { session_id: conversation.id } });
  conversation.forget();
  tabs.postMessage({ id: conversation.id, isDeleted: true });
  await refreshList();
}

tabs.onmessage = ({ data: { id, isDeleted } }) => {
  const conversation = known.get(id);
  if (isDeleted) conversation?.forget();
  if (conversation?.turns || conversation?.unconfirmed) sync(conversation);
  else refreshList();
};

drafts.names().forEach(conversationOf);
const restored = outbox.all().then((questions) => {
  for (const question of questions) {
    const conversation = conversationOf(question.conversationId);
    conversation.unconfirmed ??= question;
    conversation.touchedAt ||= question.sentAt;
  }
  changed();
});
