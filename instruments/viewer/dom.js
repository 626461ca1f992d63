// Builds elements. Strings only ever become text nodes, so no name from a model can be markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const byId = (id) => document.getElementById(id);

/** Leaves unchanged content alone, so that a new frame does not swallow a click or a text selection. */
export function show(parent, ...children) {
  const shown = parent.childNodes;
  if (shown.length !== children.length) return parent.replaceChildren(...children);
  children.forEach((child, i) => shown[i].isEqualNode(child) || shown[i].replaceWith(child));
}

export function formatNumber(value, digits = 3) {
  if (value == null) return "–";
  const size = Math.abs(value);
  const plain = size === 0 || (size >= 1e-3 && size < 1e5);
  return plain ? String(Number(value.toPrecision(digits))) : value.toExponential(digits - 2);
}

export const formatMs = (ms) => (ms < 1 ? `${formatNumber(ms * 1000)} µs` : `${formatNumber(ms)} ms`);

export const formatCount = (count) => count.toLocaleString("en");

export const formatShape = (shape) => shape.join("×") || "scalar";
