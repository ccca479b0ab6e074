// Markdown's blocks. Any text is valid, cut off anywhere, and a line is read once for each level that it is nested in.

import { button, node, patch } from "../tree.js";
import { afterFormula } from "./formulas.js";
import { barsOf, parseInline } from "./inline.js";
import { highlighted } from "./rendering.js";

const MAX_DEPTH = 12; // Of quotes and lists. Deeper marks stay text.
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})(.*)$/s;
const HEADING = /^ {0,3}(#{1,6})(?: |$)/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)])(?: {1,3}|$)/;
const DIVIDER = /^:?-+:?$/;

// Shows a text that grows. Only the blocks that changed are parsed in full and drawn again.
export class MarkdownView {
  constructor(element) {
    this.element = element;
    this.blocks = [];
  }

  show(text) {
    if (text === this.text) return;
    this.text = text;
    const lines = text.split(/\r\n?|\n/);
    const blocks = splitBlocks(lines, 0).map(({ start, end, make }, index) => {
      const source = lines.slice(start, end).join("\n");
      return this.blocks[index]?.source === source ? this.blocks[index] : { source, tree: make() };
    });
    patch(this.element, this.blocks.map((block) => block.tree), blocks.map((block) => block.tree));
    this.blocks = blocks;
  }
}

// Each kind of block is a function that gives the block's `end` and a way to `make` its tree, or nothing.
function splitBlocks(lines, depth) {
  const kinds = depth < MAX_DEPTH ? [fence, heading, rule, quote, list, table] : [];
  const blocks = [];
  let paragraphStart = null;
  const endParagraph = (end) => {
    const start = paragraphStart;
    if (start !== null) blocks.push({ start, end, make: () => paragraph(lines.slice(start, end)) });
    paragraphStart = null;
  };
  for (let start = 0; start < lines.length; ) {
    let block;
    if (isBlank(lines[start])) endParagraph(start);
    else if (kinds.some((kind) => (block = kind(lines, start, depth)))) {
      endParagraph(start);
      blocks.push({ start, ...block });
    } else paragraphStart ??= start;
    start = block ? block.end : afterFormula(lines, start);
  }
  endParagraph(lines.length);
  return blocks;
}

function parseBlocks(lines, depth) {
  return splitBlocks(lines, depth).map((block) => block.make());
}

function paragraph(lines) {
  return node("p", parseInline(lines.map((line) => line.trim()).join("\n")));
}

function fence(lines, start) {
  const [, indent, marks, info] = FENCE.exec(lines[start]) ?? [];
  if (!marks) return null;
  const closes = (line) => /^(`+|~+)$/.test(line.trim()) && line.trim().startsWith(marks);
  const end = firstFrom(lines, start + 1, (line) => closes(line) && indentOf(line) < indent.length + 4);
  const make = () => {
    const code = lines.slice(start + 1, end).map((line) => dedent(line, indent.length));
    const bar = [node("span", [info.trim()]), button("Copy", { name: "copy" })];
    const language = /^[\w+#.-]*/.exec(info.trim())[0];
    const body = node("pre", [highlighted(code.join("\n"), language)], { tabindex: "0" });
    return node("div", [node("div", bar), body], { class: "code" });
  };
  return { end: end + 1, make };
}

function heading(lines, start) {
  const [marks, hashes] = HEADING.exec(lines[start]) ?? [];
  const make = () => node(`h${hashes.length}`, parseInline(lines[start].slice(marks.length).trim()));
  return marks && { end: start + 1, make };
}

function rule(lines, start) {
  const marks = /^ *[-*_]/.test(lines[start]) ? lines[start].replaceAll(" ", "") : "";
  return /^(-{3,}|\*{3,}|_{3,})$/.test(marks) && { end: start + 1, make: () => node("hr") };
}

function quote(lines, start, depth) {
  const end = firstFrom(lines, start, (line) => !QUOTE.test(line));
  const inner = () => lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return end > start && { end, make: () => node("blockquote", parseBlocks(inner(), depth + 1)) };
}

// Two spaces, or a tab, put a line inside an item whatever the width of its number, as models tend to write.
function list(lines, start, depth) {
  const first = ITEM.exec(lines[start]);
  if (!first) return null;
  const items = [];
  let end = start;
  while (end < lines.length && !rule(lines, end)) {
    const [marker, indent, bullet] = ITEM.exec(lines[end]) ?? [];
    if (bullet?.at(-1) !== first[2].at(-1)) break;
    const outside = (line) => !isBlank(line) && indentOf(line) < indent.length + 2;
    const next = firstFrom(lines, afterFormula(lines, end), outside);
    const rest = lines.slice(end + 1, next).map((line) => dedent(line, marker.length));
    items.push({ value: `${parseInt(bullet, 10)}`, lines: [lines[end].slice(marker.length), ...rest] });
    end = next;
  }
  const make = () => {
    const ordered = first[2].length > 1;
    const item = ({ value, lines }) => node("li", parseBlocks(lines, depth + 1), ordered ? { value } : {});
    return node(ordered ? "ol" : "ul", items.map(item));
  };
  return { end, make };
}

function table(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("|")) return null;
  const dividers = cellsOf(lines[start + 1]);
  const columns = dividers.length;
  if (!dividers.every((cell) => DIVIDER.test(cell)) || cellsOf(lines[start], columns).length !== columns) return null;
  const end = firstFrom(lines, start + 2, (line) => !line.includes("|"));
  const make = () => {
    const sides = dividers.map((cell) => (!cell.endsWith(":") ? "left" : cell.startsWith(":") ? "center" : "right"));
    const cell = (tag, text, index) => node(tag, parseInline(text, true), { class: sides[index] ?? "left" });
    const row = (tag, line) => node("tr", cellsOf(line, columns).map((text, index) => cell(tag, text, index)));
    const body = node("tbody", lines.slice(start + 2, end).map((line) => row("td", line)));
    const whole = node("table", [node("thead", [row("th", lines[start])]), body]);
    return node("div", [whole], { class: "table", tabindex: "0" });
  };
  return { end, make };
}

// A bar in code or in a formula ends no cell, unless that is how the row gets the right number of them.
function cellsOf(line, columns) {
  const inner = line.trim().replace(/^\|/, "").replace(/(?<!\\)\|$/, "");
  let cells = inner.split(/(?<!\\)\|/);
  if (columns && cells.length !== columns) {
    const bars = barsOf(inner);
    cells = [-1, ...bars].map((bar, index) => inner.slice(bar + 1, bars[index]));
  }
  return cells.map((cell) => cell.trim());
}

function firstFrom(lines, index, test) {
  while (index < lines.length && !test(lines[index])) index++;
  return index;
}

function isBlank(line) {
  return !/\S/.test(line);
}

function indentOf(line) {
  const spaces = /^ */.exec(line)[0].length;
  return line[spaces] === "\t" ? spaces + 4 : spaces;
}

function dedent(line, width) {
  return width && line[0] === "\t" ? line.slice(1) : line.slice(Math.min(width, /^ */.exec(line)[0].length));
}
