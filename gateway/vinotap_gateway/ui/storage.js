// What the page keeps in the browser. Storage can be full or forbidden, and the page works without it.

class Shelf {
  constructor(area, prefix) {
    Object.assign(this, { area, prefix });
  }

  get(name, fallback) {
    try {
      return JSON.parse(window[this.area].getItem(this.prefix + name)) ?? fallback;
    } catch {
      return fallback;
    }
  }

  // Null removes the entry. False if the browser refused.
  set(name, value) {
    try {
      if (value === null) window[this.area].removeItem(this.prefix + name);
      else window[this.area].setItem(this.prefix + name, JSON.stringify(value));
      return true;
    } catch {
      return false;
    }
  }

  names() {
    try {
      const keys = Object.keys(window[this.area]).filter((key) => key.startsWith(this.prefix));
      return keys.map((key) => key.slice(this.prefix.length));
    } catch {
      return [];
    }
  }
}

export const remembered = new Shelf("localStorage", "vinotap.");

// The page reloads when the account changes, so these hold for its life. A tenant of undefined is not known yet.
export const key = remembered.get("key", "");
export const tenant = remembered.get("tenant", key ? undefined : "");

// Whatever a person wrote is kept under their tenant's name: for all tabs, or for this one.
export const ofTenant = (folder) => new Shelf("localStorage", `vinotap/${tenant}/${folder}/`);
export const ofTab = (folder) => new Shelf("sessionStorage", `vinotap/${tenant}/${folder}/`);

export const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(36)).join("");

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let database;

async function inOutbox(work) {
  try {
    database ??= resultOf(
      Object.assign(indexedDB.open(`vinotap/${tenant}`), {
        onupgradeneeded: ({ target }) => target.result.createObjectStore("outbox", { keyPath: "turnId" }),
      }),
    );
    const transaction = (await database).transaction("outbox", "readwrite");
    const ended = new Promise((resolve) => (transaction.oncomplete = transaction.onabort = resolve));
    const result = await resultOf(work(transaction.objectStore("outbox")));
    await ended;
    return result;
  } catch {
    return null;
  }
}

// Questions that were sent, and that the service is not known to have stored. IndexedDB has room for their files.
export const outbox = {
  all: () => inOutbox((store) => store.getAll()),
  put: (question) => inOutbox((store) => store.put(question)),
  remove: (turnId) => inOutbox((store) => store.delete(turnId)),
};
