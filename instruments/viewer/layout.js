// Places boxes with dagre, one group at a time. Closed groups cost nothing, and identical layers are laid out once.

import { lineage, OTHERS } from "./graph.js";

export const BOX = { width: 124, height: 36 };
export const TITLE_HEIGHT = 22;
const PADDING = 7;
const MAX_ROUTED_EDGES = 60;
const MAX_CACHED = 2000;
const OVERVIEW = { boxes: 150, trials: 30, scale: 0.8 };

const cache = new Map();

/** `{item, width, height}`, and for an open group `children` (the same, with `x` and `y` inside it) and `edges`. */
export function layOut(item, open) {
  if (!item.children || (item.parent && !open.has(item.id))) return { item, ...BOX };
  const boxes = item.children.map((child) => layOut(child, open));
  const problem = {
    sizes: boxes.map(({ width, height }) => ({ width, height })),
    edges: [...item.edges.values()],
    across: isStack(item),
  };
  const key = JSON.stringify(problem);
  if (cache.size > MAX_CACHED) cache.clear();
  if (!cache.has(key)) cache.set(key, solve(problem));
  const { corners, ...rest } = cache.get(key);
  return { item, ...rest, children: boxes.map((box, i) => ({ ...box, ...corners[i] })) };
}

/** The groups to open at first: the largest, and all layers alike, for as long as the whole stays readable. */
export function chooseOverview(root, { width, height }) {
  const scaleOf = (box) => Math.min(width / box.width, height / box.height);
  const family = (group) => group.id.replace(/\d+/g, "#");
  const refused = new Set([OTHERS]);
  let open = new Set();
  for (let trial = 0; trial < OVERVIEW.trials; trial++) {
    const shown = visible(root, open);
    const closed = shown.filter((item) => item.children && !open.has(item.id) && !refused.has(family(item)));
    if (!closed.length) break;
    const largest = closed.reduce((a, b) => (b.members.length > a.members.length ? b : a));
    const alike = closed.filter((group) => family(group) === family(largest));
    const wider = new Set([...open, ...alike.map((group) => group.id)]);
    const readable = visible(root, wider).length <= OVERVIEW.boxes && scaleOf(layOut(root, wider)) >= OVERVIEW.scale;
    if (readable) open = wider;
    else refused.add(family(largest));
  }
  return open;
}

const visible = (group, open) =>
  group.children.flatMap((child) =>
    child.children && open.has(child.id) ? [child, ...visible(child, open)] : [child],
  );

/** Repeated layers go side by side, each flowing downwards. One long column would leave most of a screen empty. */
const isStack = (group) => hasLayers(group) && !lineage(group.parent).some(hasLayers);

const hasLayers = ({ children }) =>
  children.filter((child) => child.isRun || (child.children && /(^|\.)\d+$/.test(child.label))).length > 1;

function solve({ sizes, edges, across }) {
  if (!sizes.length) return { ...BOX, corners: [], edges: [] };
  const graph = new dagre.graphlib.Graph();
  graph.setGraph({ rankdir: across ? "LR" : "TB", ranksep: across ? 18 : 16, nodesep: 12, edgesep: 6 });
  sizes.forEach((size, i) => graph.setNode(i, { ...size }));
  // dagre's time grows with the total length of the edges. In a dense group the longest are drawn straight instead.
  const span = ({ from, to }) => Math.abs(to - from);
  const routed = edges.toSorted((a, b) => span(a) - span(b)).slice(0, MAX_ROUTED_EDGES);
  for (const { from, to } of routed) graph.setEdge(from, to, {});
  dagre.layout(graph);

  const centres = sizes.map((_, i) => graph.node(i));
  const routes = edges.map(({ from, to }) => {
    const bends = graph.edge(from, to)?.points.slice(1, -1) ?? [];
    const start = port(centres[from], bends[0] ?? centres[to], across);
    return [start, ...bends, port(centres[to], bends.at(-1) ?? centres[from], across)];
  });
  // dagre's own extent leaves out the edges that pass beside the boxes.
  const corners = centres.map(({ x, y, width, height }) => ({ x: x - width / 2, y: y - height / 2 }));
  const farCorners = centres.map(({ x, y, width, height }) => ({ x: x + width / 2, y: y + height / 2 }));
  const points = [...corners, ...farCorners, ...routes.flat()];
  const [xs, ys] = [points.map(({ x }) => x), points.map(({ y }) => y)];
  const [left, top] = [Math.min(...xs) - PADDING, Math.min(...ys) - TITLE_HEIGHT];
  const shift = ({ x, y }) => ({ x: x - left, y: y - top });
  return {
    width: Math.max(...xs) + PADDING - left,
    height: Math.max(...ys) + PADDING - top,
    corners: corners.map(shift),
    edges: edges.map(({ plumbing }, i) => ({ plumbing, points: routes[i].map(shift) })),
  };
}

/** Where an edge meets a box: on the side that faces along the flow, as near to the point `towards` as it can. */
function port({ x, y, width, height }, towards, across) {
  const near = (centre, size, goal) => centre + Math.max(-size * 0.4, Math.min(size * 0.4, goal - centre));
  return across
    ? { x: x + (Math.sign(towards.x - x) * width) / 2, y: near(y, height, towards.y) }
    : { x: near(x, width, towards.x), y: y + (Math.sign(towards.y - y) * height) / 2 };
}
