// Builds the server's tree for a formula from listed elements, attributes and styles only.

const MATHML = "http://www.w3.org/1998/Math/MathML";
const words = (text) => new Set(text.trim().split(/\s+/));
const MATH_TAGS = words(`math menclose mfrac mi mmultiscripts mn mo mover mpadded mphantom mprescripts mroot mrow mspace
  msqrt msub msubsup msup mtable mtd mtext mtr munder munderover`);
const TEXT_TAGS = words("b code em i s span u");
const ATTRIBUTES = words(`accent accentunder depth display displaystyle form height largeop linethickness lspace
  mathsize mathvariant maxsize minsize movablelimits notation rspace scriptlevel stretchy symmetric voffset width`);
// Colours are left out, as one that suits the light theme may not show on the dark one.
const STYLES = words(`border-bottom border-left border-right border-top justify-items math-shift padding-bottom
  padding-left padding-right padding-top text-align width`);

// Null if the tree has an element that is not listed.
export function buildFormula(tree) {
  if (typeof tree === "string") return document.createTextNode(tree);
  const { tag, attributes, children } = tree;
  const parts = children.map(buildFormula);
  if (!(MATH_TAGS.has(tag) || TEXT_TAGS.has(tag)) || parts.includes(null)) return null;
  const element = TEXT_TAGS.has(tag) ? document.createElement(tag) : document.createElementNS(MATHML, tag);
  for (const [name, value] of Object.entries(attributes)) if (ATTRIBUTES.has(name)) element.setAttribute(name, value);
  for (const declaration of attributes.style?.split(";") ?? []) {
    const [name, value] = declaration.split(":").map((part) => part.trim());
    if (STYLES.has(name)) element.style.setProperty(name, value);
  }
  element.append(...parts);
  return element;
}
