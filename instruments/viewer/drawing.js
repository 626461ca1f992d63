// Draws a layout as SVG once, and then repaints it in place for each frame.

import { formatShape, svg } from "./dom.js";
import { lineage } from "./graph.js";
import { TITLE_HEIGHT } from "./layout.js";
import { hasNan } from "./runs.js";

const INSET = 8;
const LINES = [15, 29];
const FIGURE_WIDTH = 42;
const MAX_STRIPES = 36;
const LINE_LENGTH = 17; // Letters, which a shape and a figure share.
const LETTER_WIDTH = 6.3;

export class Drawing {
  /** For each visible item: its place in the scene, and the elements that change. */
  #views = new Map();

  constructor(scene, layout, nodes, onClick) {
    this.width = layout.width;
    this.height = layout.height;
    this.nodes = nodes;
    this.onClick = onClick;
    scene.replaceChildren(...this.#contents(layout, { x: 0, y: 0 }));
  }

  /** The box that shows an item: its own, or that of the closed group that hides it. */
  viewOf(item) {
    return this.#views.get(lineage(item).findLast((ancestor) => this.#views.has(ancestor)));
  }

  paint(nodes, scale) {
    for (const [item, { element, figure, detail, stripes }] of this.#views) {
      const members = item.members.map((position) => nodes[position]);
      const value = scale.figure(members);
      figure.textContent = value === null ? "" : scale.metric.format(value);
      for (const { rect, positions } of stripes ?? []) rect.style.fill = scale.colour(positions.map((i) => nodes[i]));
      if (!detail) continue;
      const [node] = members;
      const shape = formatShape(node.shape);
      if (hasNan(node)) figure.textContent = "NaN";
      const room = LINE_LENGTH - (figure.textContent && figure.textContent.length + 1);
      detail.textContent = clip(node.leaf ? `${node.leaf} ${shape}` : shape, room);
      element.style.setProperty("--heat", scale.colour(members));
    }
  }

  /** Gives a class to the boxes that show `items`, and to no others. */
  mark(className, items) {
    const marked = new Set(items.map((item) => this.viewOf(item)));
    for (const view of this.#views.values()) view.element.classList.toggle(className, marked.has(view));
  }

  #contents({ edges, children }, origin) {
    return [...edges.map(drawEdge), ...children.map((child) => this.#box(child, origin))];
  }

  #box(layout, origin) {
    const { item, width, height, children } = layout;
    const node = this.nodes[item.position];
    const kind = children ? "open" : !node ? "closed" : node.leaf ? "leaf" : "node";
    const body = svg("rect", { class: "body", width, height });
    const element = svg("g", { class: `box ${kind}`, transform: `translate(${layout.x} ${layout.y})` }, body);
    const figure = svg("text", { class: "detail figure", x: width - INSET, y: children ? LINES[0] : LINES[1] });
    const view = { element, figure, x: origin.x + layout.x, y: origin.y + layout.y, width, height };
    const handle = children ? svg("rect", { class: "handle", width, height: TITLE_HEIGHT }) : element;
    handle.append(svg("title", {}, node ? `${node.op}: ${node.name}` : `${item.label}: ${item.members.length} values`));
    handle.addEventListener("click", () => this.onClick(item));

    const room = Math.floor((width - 2 * INSET - (children ? FIGURE_WIDTH : 0)) / LETTER_WIDTH);
    const label = node ? clipMiddle(item.label, room) : clip(`${children ? "▾" : "▸"} ${item.label}`, room);
    if (children) element.append(handle);
    element.append(svg("text", { class: "label", x: INSET, y: LINES[0] }, label), figure);
    if (children) {
      element.append(...this.#contents(layout, view));
    } else if (node) {
      element.append((view.detail = svg("text", { class: "detail", x: INSET, y: LINES[1] })));
    } else {
      view.stripes = drawStripes(item.members, width - 2 * INSET - FIGURE_WIDTH);
      element.append(svg("g", { class: "stripes" }, ...view.stripes.map(({ rect }) => rect)));
    }
    this.#views.set(item, view);
    return element;
  }
}

const clip = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

/** Keeps both the layer and the op of a name such as `layer.3/attention/self/Softmax`. */
function clipMiddle(text, length) {
  const half = Math.floor((length - 1) / 2);
  return text.length > length ? `${text.slice(0, half)}…${text.slice(-half)}` : text;
}

/** A closed group still shows the colour of each node in it, in order of execution. */
function drawStripes(members, width) {
  const count = Math.min(members.length, MAX_STRIPES);
  const start = (i) => Math.floor((i * members.length) / count);
  const step = width / count;
  return Array.from({ length: count }, (_, i) => ({
    rect: svg("rect", { x: INSET + i * step, y: 22, width: step > 5 ? step - 1 : step, height: 8 }),
    positions: members.slice(start(i), start(i + 1)),
  }));
}

/** Rounds each bend off, between the midpoints of the segments that meet there. */
function drawEdge({ points, plumbing }) {
  const at = ({ x, y }) => `${x} ${y}`;
  const midway = (a, b) => at({ x: (a.x + b.x) / 2, y: (a.y + b.y) / 2 });
  const bends = points.slice(1, -1).map((point, i) => `Q${at(point)} ${midway(point, points[i + 2])}`);
  const d = `M${at(points[0])} L${midway(points[0], points[1])} ${bends.join(" ")} L${at(points.at(-1))}`;
  return svg("path", { class: plumbing ? "edge plumbing" : "edge", d });
}
