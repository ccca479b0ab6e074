// One chat. Its turns form a tree: an edit or a new answer is another version of a turn, under the same parent.

const VERSION = 1;
const TITLE_CHARACTERS = 60;

// Browsers withhold randomUUID from plain HTTP on another machine.
export function newId() {
  return [...crypto.getRandomValues(new Uint8Array(8))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

// `ending` is null until it ends, and then a finish reason, "stopped" or "failed".
export function emptyAnswer() {
  return { text: "", reasoning: "", ending: null, error: "", model: "", timings: null };
}

export class Chat {
  id = newId();
  revision = 0; // Of the stored chat that this one builds on.
  updated = Date.now();
  model = "";
  system = ""; // The system prompt of its last request.
  turns = []; // Each is { parent, text, files, answer }, and never moves. `parent` is an index or null.
  leaf = null; // The index of the last turn that is shown.
  draft = { text: "", files: [] }; // A file is { id, name, kind }.
  blobs = new Map(); // The content of each file, by its id.
  running = null; // While an answer is on its way: { index, controller, progress }.

  get hasDraft() {
    return this.draft.text.trim() !== "" || this.draft.files.length > 0;
  }

  get isEmpty() {
    return !this.turns.length && !this.hasDraft;
  }

  get summary() {
    const { text, files } = this.turns[this.path[0]] ?? this.draft;
    const words = [...text.trim().slice(0, 1000).replace(/\s+/g, " ")].slice(0, TITLE_CHARACTERS).join("");
    return { id: this.id, revision: this.revision, title: words || (files[0]?.name ?? ""), updated: this.updated };
  }

  // What is stored, apart from the summary and the files' content.
  get record() {
    const { model, system, turns, leaf, draft } = this;
    return { version: VERSION, model, system, turns, leaf, draft };
  }

  get fileIds() {
    return new Set([...this.turns, this.draft].flatMap(({ files }) => files.map(({ id }) => id)));
  }

  // The indices of the turns that are shown, in order.
  get path() {
    const path = [];
    for (let index = this.leaf; index !== null; index = this.turns[index].parent) path.push(index);
    return path.reverse();
  }

  restore({ summary: { id, revision, updated }, record: { version, ...record }, blobs }) {
    if (version !== VERSION) throw new Error("A later version of ninfer stored it.");
    return Object.assign(this, record, { id, revision, updated, blobs });
  }

  add(parent, { text, files }) {
    this.leaf = this.turns.push({ parent, text, files, answer: emptyAnswer() }) - 1;
  }

  // A turn that failed with no answer would fail again as history, so the next message becomes a version of it.
  addDraft() {
    const last = this.turns[this.leaf];
    this.add(last?.answer.error && !last.answer.text ? last.parent : this.leaf, this.draft);
    this.draft = { text: "", files: [] };
  }

  // A turn that has nothing to lose is used again.
  repeat(index) {
    const turn = this.turns[index];
    if (turn.answer.text || turn.answer.reasoning || index !== this.leaf) this.add(turn.parent, turn);
    else turn.answer = emptyAnswer();
  }

  versionsOf(index) {
    return [...this.turns.keys()].filter((other) => this.turns[other].parent === this.turns[index].parent);
  }

  // Shows this turn, and the newest of what followed it.
  turnTo(index) {
    const below = new Set([index]);
    this.turns.forEach(({ parent }, other) => below.has(parent) && below.add(other));
    this.leaf = [...below].at(-1);
  }
}
