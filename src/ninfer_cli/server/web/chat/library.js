// All chats: which one is open, saving them as they change, and following what other tabs do to them.

import { whyNotStored } from "../stored.js";
import { byId, say } from "../tree.js";
import { Chat, newId } from "./chat.js";
import { deleteChat, readChat, readSummaries, writeChat } from "./store.js";

const STREAM_SAVE_MS = 1000;

const [nav, problem, note] = byId("chats", "chats-problem", "complaint");
const tabs = new BroadcastChannel("ninfer-chats");
const listeners = { open: [], turns: [], answer: [], list: [] };

let current = new Chat();
let stored = []; // The summaries.
let navigations = 0;
let queue = Promise.resolve();
let queued = 0;
let timer = null;
const held = new Set([current]); // The open chat, and those that are running or not saved.
const unsaved = new Set();

export function currentChat() {
  return current;
}

// "open": another chat is shown. "turns": the open one has changed, or only its running "answer". "list": any has.
export function on(event, listener) {
  listeners[event].push(listener);
}

export function summaries() {
  const own = [...held].map((chat) => chat.summary);
  const all = new Map([...stored, ...own].map((summary) => [summary.id, summary]));
  return [...all.values()].filter(({ title }) => title).sort((one, other) => other.updated - one.updated);
}

export function start() {
  addEventListener("hashchange", openAddress);
  tabs.addEventListener("message", follow);
  document.addEventListener("visibilitychange", () => (document.hidden ? flush() : follow()));
  addEventListener("beforeunload", (event) => unsaved.size && !problem.hidden && event.preventDefault());
  if (!current.isEmpty) save(current);
  if (location.hash) openAddress();
  else open(current);
  follow();
}

export function newChat() {
  if (current.isEmpty) return;
  history.pushState(null, "", location.href);
  open(new Chat());
}

// Null if there is none.
export async function findChat(id) {
  const own = () => [...held].find((chat) => chat.id === id);
  const found = own() ? null : await readChat(id);
  return own() ?? (found && new Chat().restore(found));
}

export function removeChat(id) {
  for (const chat of [...held].filter((each) => each.id === id)) {
    chat.running?.controller.abort();
    held.delete(chat);
    unsaved.delete(chat);
    if (chat === current) open(new Chat());
  }
  inTurn(async () => {
    await deleteChat(id).catch((error) => say(note, `The chat was not deleted. ${whyNotStored(error)}`));
    await announce();
  });
}

// Call this after a change to a chat's turns.
export function changed(chat) {
  if (chat === current) emit("turns");
  save(chat);
}

// Call this as an answer grows.
export function grew(chat) {
  if (chat === current) emit("answer");
  if (!held.has(chat)) return;
  unsaved.add(chat);
  timer ??= setTimeout(flush, STREAM_SAVE_MS);
  showBusy();
}

export function save(chat) {
  if (!held.has(chat)) return; // It has been deleted.
  unsaved.add(chat);
  emit("list");
  flush();
}

function emit(event) {
  for (const listener of listeners[event]) listener();
}

async function openAddress() {
  const [id, navigation] = [location.hash.slice(1), ++navigations];
  try {
    const chat = id ? await findChat(id) : null;
    if (navigation === navigations) open(chat ?? (current.isEmpty ? current : new Chat()));
  } catch (error) {
    open(new Chat());
    say(note, `That chat cannot be opened. ${error.message}`);
  }
}

function open(chat) {
  navigations++;
  held.add((current = chat));
  history.replaceState(null, "", `#${chat.id}`);
  say(note, "");
  release();
  for (const event of ["open", "turns", "list"]) emit(event);
}

function release() {
  if (queued) return;
  for (const chat of held) if (chat !== current && !chat.running && !unsaved.has(chat)) held.delete(chat);
}

// Reading and writing take turns, so that neither sees the other half done.
function inTurn(work) {
  queued++;
  showBusy();
  queue = queue.then(work).catch(complain).finally(() => {
    queued--;
    release();
    showBusy();
    emit("list");
  });
}

function showBusy() {
  nav.setAttribute("aria-busy", queued > 0 || timer !== null);
}

function complain(error) {
  say(problem, `Chats are not being saved. ${whyNotStored(error)} Export them before you leave this page.`);
}

function flush() {
  clearTimeout(timer);
  timer = null;
  inTurn(async () => {
    if (!unsaved.size) return;
    let failure = null;
    for (const chat of [...unsaved]) {
      if (!unsaved.delete(chat)) continue;
      await write(chat).catch((error) => {
        failure = error;
        if (held.has(chat)) unsaved.add(chat);
      });
    }
    if (failure) complain(failure);
    else say(problem, "");
    await announce();
  });
}

async function write(chat) {
  let revision = await writeChat(chat);
  if (revision === null) {
    chat.id = newId();
    if (chat === current) history.replaceState(null, "", `#${chat.id}`);
    say(note, "Another tab changed this chat at the same time. Both versions are in the list.");
    revision = await writeChat(chat);
  }
  chat.revision = revision;
}

async function announce() {
  tabs.postMessage(null);
  stored = await readSummaries();
}

// The open chat takes what another tab has made of it, unless this tab is changing it too.
function follow() {
  inTurn(async () => {
    stored = await readSummaries();
    const chat = current;
    if (chat.isEmpty || stored.find(({ id }) => id === chat.id)?.revision === chat.revision) return;
    const found = await readChat(chat.id);
    if (chat !== current || chat.running || unsaved.has(chat)) return;
    if (!found) return open(new Chat());
    chat.restore(found);
    emit("turns");
  });
}
