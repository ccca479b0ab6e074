// Markdown within a block: code, formulas, emphasis and links, in one pass. What is not closed yet stays as it was
// written, and so does a mark that may be a sign of arithmetic or part of a name.

import { node } from "../tree.js";
import { FORMULA_START, awaitsEnd, formulaAt } from "./formulas.js";
import { formula } from "./rendering.js";

const MAX_OPEN = 16; // Marks that may await their partner at once. This bounds both the search and the nesting.
const SAFE_PROTOCOLS = ["http:", "https:", "mailto:"];
const ADDRESS = /<?\bhttps?:\/\/[^\s<>`*[\]\u3000-\u303f\uff00-\uffef]+>?/;
const MARKS = [FORMULA_START, /\\[\\`*_~$#|]|`+|\*+|_+|~+|!?\[|\]|\||<br ?\/?>/, ADDRESS];
const MARK = new RegExp(MARKS.map((pattern) => pattern.source).join("|"), "g");
const DESTINATION = /\(((?:[^\s()]|\([^\s()]*\)){1,2048})(?: "([^"\n]*)")?\)/y;
const WORD = /[\p{L}\p{N}]/u;
const OPERAND = /[\p{L}\p{N})\]}]/u;
const SPACED_SCRIPT = /[\p{Script=Latin}\p{Script=Greek}\p{N}]/u;
const WINDOWS_PATH = /(\b[A-Za-z]:(\\\S*)?|\\\\\w\S*)$/;

// In a table's cell, `<br>` breaks the line and `\|` is a bar even in code.
export function parseInline(text, inCell = false) {
  return new InlineParser(text, inCell).parse();
}

// Where a text has a bar that is neither escaped nor in code or a formula.
export function barsOf(text) {
  const parser = new InlineParser(text, true);
  parser.parse();
  return parser.bars;
}

class InlineParser {
  constructor(text, inCell) {
    this.text = text;
    this.inCell = inCell;
    this.bars = [];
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
      if (FORMULA_START.exec(mark)?.index === 0) this.formula(mark, found.index);
      else if (mark[0] === "\\") this.escape(mark, found.index);
      else if (mark === "|") this.bar(found.index);
      else if (mark.startsWith("<br")) this.out.push(this.inCell ? node("br") : mark);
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

  escape(mark, start) {
    const literal = mark === "\\\\" || WINDOWS_PATH.test(this.text.slice(Math.max(0, start - 80), start));
    this.out.push(literal ? mark : mark[1]);
  }

  bar(place) {
    this.bars.push(place);
    this.out.push("|");
  }

  // A display formula is a block, which takes the place of the line breaks around it.
  formula(mark, start) {
    const found = formulaAt(this.text, start, mark);
    if (!found) {
      if (awaitsEnd(this.text, start, mark)) this.at = this.text.length;
      return this.out.push(this.text.slice(start, this.at));
    }
    this.at = start + found.source.length;
    if (found.display) {
      this.out.push(this.out.pop().replace(/\n$/, ""));
      if (this.text[this.at] === "\n") this.at++;
    }
    this.out.push(formula(found));
  }

  code(mark) {
    const starts = this.backticks.get(mark.length) ?? [];
    while (starts.at(-1) < this.at) starts.pop();
    if (!starts.length) return this.out.push(mark);
    const written = this.text.slice(this.at, starts.at(-1));
    const code = this.inCell ? written.replaceAll("\\|", "|") : written;
    const padded = code.startsWith(" ") && code.endsWith(" ") && code.trim();
    this.out.push(node("code", [padded ? code.slice(1, -1) : code]));
    this.at = starts.pop() + mark.length;
  }

  emphasis(run) {
    const [mark] = run;
    if (run.length > 3 || (mark === "~" && run.length !== 2)) return this.out.push(run);
    const before = this.text[this.at - run.length - 1] ?? " ";
    const after = this.text[this.at] ?? " ";
    const closes = before.trim() && mayClose(run, after);
    const opens = after.trim() && mayOpen(run, before, after);
    let left = run.length;
    while (closes && left) {
      const place = this.open.findLastIndex((opener) => opener.mark === mark);
      if (place < 0) break;
      const { index } = this.open[place];
      const waiting = this.out[index].length;
      if (opens && waiting + left === 3) break; // Such a run opens a span of its own.
      if (this.isName(run, index)) break;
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

  // Such as __init__, or the marks of a pattern such as */* with only punctuation between them.
  isName(run, index) {
    const inside = this.out.length === index + 2 && this.out.at(-1);
    return typeof inside === "string" && (/^[./\\,]+$/.test(inside) || (run === "__" && /^\w+$/.test(inside)));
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
    this.out.push(link(href, label.length ? label : [href], destination[2]));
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

// A mark that follows an operand is arithmetic or an index: 2*3, x**2, f(x)*y, {a}_1. Chinese has no spaces to go by.
function mayOpen(run, before, after) {
  if (run[0] === "~") return true;
  if (!OPERAND.test(before)) return !(run === "*" && before === "/");
  const unspaced = (character) => WORD.test(character) && !SPACED_SCRIPT.test(character);
  return run.startsWith("**") && (unspaced(before) || unspaced(after));
}

// The initial of a word may be bold.
function mayClose(run, after) {
  if (run[0] === "_") return !WORD.test(after) && after !== "{";
  return run === "*" ? !SPACED_SCRIPT.test(after) : !/\d/.test(after);
}

function safeAddress(text) {
  try {
    const url = new URL(text);
    return SAFE_PROTOCOLS.includes(url.protocol) ? url.href : null;
  } catch {
    return null;
  }
}

function link(href, children, note) {
  const title = note ? `${note}\n${href}` : href;
  return node("a", children, { href, title, target: "_blank", rel: "noopener noreferrer" });
}

function joinText(items) {
  const joined = [];
  for (const item of items) {
    if (typeof item === "string" && typeof joined.at(-1) === "string") joined[joined.length - 1] += item;
    else if (item) joined.push(item);
  }
  return joined;
}
