// All of the tenant's conversations, kept in step with the service and with the page's other tabs.
import { call, patience } from "./api.js";
import { changed, Conversation, idsOfDrafts } from "./conversation.js";
import { sleep } from "./dom.js";
import { outbox, tenant } from "./storage.js";

// The service stores a stopped reply a moment after its connection has closed.
const RETRY_DELAYS_MS = [200, 600, 2000, 5000];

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
    if (!conversation.unconfirmed.length || delay === null) return;
    await sleep(delay);
    if (!isCurrent()) return;
  }
}

// `answering` is a conversation's `send`, `resend` or `revise`.
export async function follow(conversation, answering) {
  const isInStep = await answering;
  tabs.postMessage({ id: conversation.id });
  await (isInStep ? refreshList() : sync(conversation));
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

async function readOutbox(isWanted = () => true) {
  const questions = (await outbox.all())?.sort((a, b) => a.sentAt - b.sentAt);
  for (const id of questions ? new Set([...known.keys(), ...questions.map((one) => one.conversationId)]) : []) {
    const conversation = conversationOf(id);
    if (conversation.running || !isWanted(id)) continue;
    conversation.unconfirmed = questions.filter((one) => one.conversationId === id);
    conversation.touchedAt ||= conversation.unconfirmed.at(-1)?.sentAt ?? 0;
  }
  changed();
}

tabs.onmessage = async ({ data: { id, isDeleted } }) => {
  if (isDeleted) known.get(id)?.forget();
  await readOutbox((other) => other === id);
  const conversation = known.get(id);
  if (conversation) conversation.error = ""; // the other tab has moved it on
  if (conversation?.turns || conversation?.unconfirmed.length) sync(conversation);
  else refreshList();
};

idsOfDrafts().forEach(conversationOf);
const restored = readOutbox();
