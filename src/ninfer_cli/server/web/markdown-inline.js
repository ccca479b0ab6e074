// Markdown within a block: code, emphasis and links, in one pass. What is not closed yet stays as it was written.

import { node } from "./tree.js";

const MAX_OPEN = 16; // Marks that may await their partner at once. This bounds both the search and the nesting.
const SAFE_PROTOCOLS = ["http:", "https:", "mailto:"];
const MARK = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<?\bhttps?:\/\/[^\s<>`*[\]\u3000-\u303f\uff00-\uffef]+>?/g;
const DESTINATION = /\(((?:[^\s()]|\([^\s()]*\)){1,2048})(?: "[^"\n]*")?\)/y;
const WORD = /[\p{L}\p{N}]/u;

export function parseInline(text) {
  return new InlineParser(text).parse();
}

class InlineParser {
  constructor(text) {
    this.text = text;
    this.at = 0;
    this.out = [];
    this.open = []; // Each has its `mark` and the `index` of its text in `out`.
    this.backticks = new Map(); // For each length of run, where those runs start, the last one first.
    for (const run of [...text.matchAll(/`+/g)].reverse()) {
      if (!this.backticks.has(run[0].length)) this.backticks.set(run[0].length, []);
      this.backticks.get(run[0].length).push(run.index);
    }
  }

  parse() {
    for (;;) {
      MARK.lastIndex = this.at;
      const found = MARK.exec(this.text);
      this.out.push(this.text.slice(this.at, found?.index));
      if (!found) return joinText(this.out);
      const [mark] = found;
      this.at = found.index + mark.length;
      if (mark[0] === "\\") this.out.push(mark[1]);
      else if (mark[0] === "`") this.code(mark);
      else if ("*_~".includes(mark[0])) this.emphasis(mark);
      else if (mark === "]") this.closeLink();
      else if (mark.endsWith("[")) this.opener("[", mark);
      else this.address(mark);
    }
  }

  opener(mark, text) {
    if (this.open.push({ mark, index: this.out.length }) > MAX_OPEN) this.open.shift();
    this.out.push(text);
  }

  code(mark) {
    const starts = this.backticks.get(mark.length) ?? [];
    while (starts.at(-1) < this.at) starts.pop();
    if (!starts.length) return this.out.push(mark);
    const code = this.text.slice(this.at, starts.at(-1));
    const padded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
    this.out.push(node("code", [padded ? code.slice(1, -1) : code]));
    this.at = starts.pop() + mark.length;
  }

  emphasis(run) {
    const [mark] = run;
    if (run.length > 3 || (mark === "~" && run.length !== 2)) return this.out.push(run);
    const before = this.text[this.at - run.length - 1] ?? " ";
    const after = this.text[this.at] ?? " ";
    const closes = before.trim() && !(mark === "_" && WORD.test(after));
    const opens = after.trim() && !(mark === "_" && WORD.test(before));
    let left = run.length;
    while (closes && left) {
      const place = this.open.findLastIndex((opener) => opener.mark === mark);
      if (place < 0) break;
      const { index } = this.open[place];
      const waiting = this.out[index].length;
      if (opens && waiting + left === 3) break; // The inner marks of *a**b**c* open a span of their own.
      const width = Math.min(waiting, left, 2);
      const tag = mark === "~" ? "del" : width === 2 ? "strong" : "em";
      this.out.push(node(tag, joinText(this.out.splice(index + 1))));
      this.out[index] = mark.repeat(waiting - width);
      this.open.length = waiting > width ? place + 1 : place;
      left -= width;
    }
    if (left && opens) this.opener(mark, mark.repeat(left));
    else this.out.push(mark.repeat(left));
  }

  // An image becomes a link too, as fetching it would tell another host about the chat.
  closeLink() {
    const place = this.open.findLastIndex((opener) => opener.mark === "[");
    if (place < 0) return this.out.push("]");
    DESTINATION.lastIndex = this.at;
    const destination = DESTINATION.exec(this.text);
    const href = destination && safeAddress(destination[1]);
    if (!href) {
      this.open.splice(place, 1);
      return this.out.push("]");
    }
    const label = joinText(this.out.splice(this.open[place].index).slice(1));
    this.out.push(link(href, label.length ? label : [href]));
    this.open = this.open.slice(0, place).filter((opener) => opener.mark !== "[");
    this.at += destination[0].length;
  }

  address(mark) {
    if (this.open.some((opener) => opener.mark === "[")) return this.out.push(mark);
    const start = mark[0] === "<" ? 1 : 0;
    const bracketed = start && mark.endsWith(">");
    const trailing = bracketed ? ">" : `>.,;:!?'"_~${mark.includes("(") ? "" : ")"}`;
    let end = mark.length;
    while (trailing.includes(mark[end - 1])) end--;
    const text = mark.slice(start, end);
    const href = safeAddress(text);
    if (!href) return this.out.push(mark);
    this.out.push(bracketed ? "" : mark.slice(0, start), link(href, [text]));
    if (!bracketed) this.at -= mark.length - end;
  }
}

function safeAddress(text) {
  try {
    const url = new URL(text);
    return SAFE_PROTOCOLS.includes(url.protocol) ? url.href : null;
  } catch {
    return null;
  }
}

function link(href, children) {
  return node("a", children, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

function joinText(items) {
  const joined = [];
  for (const item of items) {
    if (typeof item === "string" && typeof joined.at(-1) === "string") joined[joined.length - 1] += item;
    else if (item) joined.push(item);
  }
  return joined;
}
