// The chats in IndexedDB. Summaries lie apart so that the list loads fast, and files so that each is written once.

const NAME = "ninfer";
const VERSION = 1;
const STORES = ["summaries", "chats", "files"]; // By a chat's id, and files by [that, their own].

let connection = null;

export function readSummaries() {
  return transact("readonly", (summaries) => result(summaries.getAll()));
}

// Null if there is no such chat.
export function readChat(id) {
  return transact("readonly", async (summaries, chats, files) => {
    const requests = [summaries.get(id), chats.get(id), files.getAllKeys(filesOf(id)), files.getAll(filesOf(id))];
    const [summary, record, keys, blobs] = await Promise.all(requests.map(result));
    return summary ? { summary, record, blobs: new Map(keys.map(([, file], index) => [file, blobs[index]])) } : null;
  });
}

// Gives the new revision, or null if another tab has written the chat since it was read. An empty one is deleted.
export function writeChat(chat) {
  return transact("readwrite", async (summaries, chats, files) => {
    const { id, revision } = chat;
    const [stored, keys] = await Promise.all([summaries.get(id), files.getAllKeys(filesOf(id))].map(result));
    if (stored && stored.revision !== revision) return null;
    if (chat.isEmpty) erase(id, summaries, chats, files);
    else {
      summaries.put({ ...chat.summary, revision: revision + 1 }, id);
      chats.put(chat.record, id);
      const missing = chat.fileIds;
      for (const key of keys) if (!missing.delete(key[1])) files.delete(key);
      for (const file of missing) files.put(chat.blobs.get(file), [id, file]);
    }
    return revision + 1;
  });
}

export function deleteChat(id) {
  return transact("readwrite", (...stores) => erase(id, ...stores));
}

function erase(id, summaries, chats, files) {
  summaries.delete(id);
  chats.delete(id);
  files.delete(filesOf(id));
}

function filesOf(id) {
  return IDBKeyRange.bound([id], [id, []]);
}

// All of `work` is stored, or none of it.
async function transact(mode, work) {
  connection ??= connect();
  const database = await connection.catch((error) => {
    connection = null;
    throw error;
  });
  const transaction = database.transaction(STORES, mode);
  const ended = new Promise((resolve) => (transaction.oncomplete = transaction.onabort = resolve));
  let value;
  try {
    value = await work(...STORES.map((name) => transaction.objectStore(name)));
  } catch (error) {
    if (!transaction.error) transaction.abort();
    throw error;
  }
  if ((await ended).type === "abort") throw transaction.error;
  return value;
}

async function connect() {
  const opening = indexedDB.open(NAME, VERSION);
  opening.onupgradeneeded = () => STORES.forEach((name) => opening.result.createObjectStore(name));
  const database = await result(opening);
  database.onclose = database.onversionchange = () => {
    database.close();
    connection = null;
  };
  return database;
}

function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
