// Finds where formulas begin and end, and tells their dollar signs from those of prices and shell variables.

const ENVIRONMENT = String.raw`(?:equation|align|alignat|gather|multline)\*?|aligned|cases|array|[pbvBV]?matrix`;
const DISPLAY_MARK = new RegExp(String.raw`\\\\|\$\$+|\\[[\]]|\\(?:begin|end)\{(?:${ENVIRONMENT})\}`, "g");
const MOST_LINES = 100;

export const FORMULA_START = new RegExp(String.raw`\$+|\\[([]|\\begin\{(?:${ENVIRONMENT})\}`);

// Each form stops at the next mark of its own kind, so that a text full of open marks is still read only once.
const FORMS = {
  "$": /\$((?:\\.|[^\\$`\n])+)\$(?![\d$]|(?!(?:th|st|nd|rd|s)\b)[A-Za-z{])/y,
  "$$": /\$\$((?:\\[^]|\$(?!\$)|[^\\$`])+)\$\$/y,
  "\\(": /\\\(((?:\\[^()]|[^\\`])+)\\\)/y,
  "\\[": /\\\[((?:\\[^[\]]|[^\\`])+)\\\]/y,
};
const ENCLOSED = /(\\begin(\{[^}]+\})(?:(?!\\begin\2)[^`])*?\\end\2)/y;
const SIGNS = /[\\^_=+<>]/;
const PROSE = /(?:^|\s)\p{L}{2,}[\s,.]|\p{Script=Han}/u;

// The formula that `mark` opens at `start`, or null. Its `source` includes the marks.
export function formulaAt(text, start, mark) {
  const form = mark.startsWith("\\begin") ? ENCLOSED : FORMS[mark];
  if (!form) return null;
  form.lastIndex = start;
  const [source, latex] = form.exec(text) ?? [];
  if (!latex?.trim()) return null;
  const before = text.slice(Math.max(0, start - 2), start);
  const beginsLine = /(^|\n)$/.test(before);
  const plain = !SIGNS.test(latex);
  if (mark === "$") {
    const padded = /^\s/.test(latex);
    if (padded !== /\s$/.test(latex) || /[A-Za-z\d]$/.test(before) || (padded && /\d\s$/.test(before))) return null;
  }
  if (mark[0] === "$" && plain && (PROSE.test(latex) || !/[\p{L}\p{N}]/u.test(latex))) return null;
  if (mark === "\\[" && plain && !beginsLine) return null; // Escaped brackets, as in a citation.
  return { source, latex: latex.trim(), display: mark !== "$" && mark !== "\\(" };
}

// Whether a formula that `mark` opens at `start` is one that has not been closed yet.
export function awaitsEnd(text, start, mark) {
  const beginsLine = start === 0 || text[start - 1] === "\n";
  return ["$$", "\\["].includes(mark) && beginsLine && !text.includes(closerOf(mark), start + 2);
}

// The line after `lines[start]` and any display formula that it leaves open. No line of a formula begins a block.
export function afterFormula(lines, start) {
  const line = lines[start].replace(/`[^`]*`/g, "");
  let open = null;
  for (const found of line.matchAll(DISPLAY_MARK)) {
    if (!open && /^(\$\$$|\\\[|\\begin)/.test(found[0])) open = found;
    else if (open && found[0] === closerOf(open[0])) open = null;
  }
  if (!open) return start + 1;
  const beginsLine = !line.slice(0, open.index).trim();
  if (!beginsLine && line.slice(open.index + open[0].length).trim()) return start + 1;
  const rest = lines.slice(start + 1, start + 1 + MOST_LINES);
  const stop = rest.findIndex((each) => each.includes(closerOf(open[0])) || /^\s*(```|~~~)/.test(each));
  if (rest[stop]?.includes(closerOf(open[0]))) return start + stop + 2;
  if (!beginsLine) return start + 1;
  const blank = rest.findIndex((each, index) => index === stop || !each.trim());
  return start + 1 + (blank < 0 ? rest.length : blank);
}

function closerOf(mark) {
  return mark.replace("[", "]").replace("begin", "end");
}
