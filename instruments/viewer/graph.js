// Turns a frame's nodes into a tree of groups, each with the edges between its own children.
//
// An item of the tree has `id`, `label`, `parent` and `members`, the positions in the frame of the nodes under it.
// A group also has `children` and `edges`; any other item is one node, at `position`.

/** No group is larger, which bounds the work of any one layout, however large the model. */
const MAX_CHILDREN = 24;
const MAX_RUNS = 6;
export const OTHERS = "/ others"; // The id of a group.

export class Graph {
  /** Weights are left out and plumbing becomes edges, except for the names in `pinned`. */
  constructor(nodes, pinned) {
    this.nodes = nodes;
    this.positions = new Map(nodes.map((node, position) => [node.name, position]));
    this.readers = nodes.map(() => []);
    nodes.forEach((node, position) => new Set(node.src).forEach((source) => this.readers[source].push(position)));

    this.items = new Map();
    this.root = newGroup("", "");
    const groups = new Map();
    nodes.forEach((node, position) => {
      const isEdge = node.plumbing && this.readers[position].length > 0;
      if (pinned.has(node.name) || !(isEdge || node.leaf === "weight")) this.#insert(position, groups);
    });
    this.root.children = gatherLoose(this.root).map(simplify);
    finish(this.root);
    this.#connect();
  }

  /** Whether another frame's nodes can be shown with this graph. Shapes may differ. */
  fits(nodes) {
    const same = (a, b) => a.name === b.name && a.leaf === b.leaf && String(a.src) === String(b.src);
    return nodes.length === this.nodes.length && nodes.every((node, i) => same(node, this.nodes[i]));
  }

  hides(name) {
    return this.positions.has(name) && !this.items.has(this.positions.get(name));
  }

  /** The item of a node; for one that is not drawn, that of a node which reads it. */
  itemNear(position) {
    while (position !== undefined && !this.items.has(position)) position = this.readers[position][0];
    return this.items.get(position);
  }

  #insert(position, groups) {
    const node = this.nodes[position];
    // State, weights and uncaptured values belong where they are used.
    const host = node.leaf && node.leaf !== "input" ? (this.nodes[this.readers[position][0]] ?? node) : node;
    let group = this.root;
    for (const part of splitName(pathOf(host)).slice(0, -1)) {
      const id = `${group.id}/${part}`;
      if (!groups.has(id)) group.children.push(groups.set(id, newGroup(id, part)).get(id));
      group = groups.get(id);
    }
    const label = (splitName(pathOf(node)).at(-1) ?? node.op).replace(/_output_0$/, "");
    const item = { id: `node ${node.name}`, label, position, members: [position] };
    group.children.push(item);
    this.items.set(position, item);
  }

  #connect() {
    const origins = []; // For each node, the drawn items that its data comes from.
    this.nodes.forEach((node, position) => {
      const item = this.items.get(position);
      origins.push(item ? [item] : [...new Set(node.src.flatMap((source) => origins[source]))]);
      if (!item) return;
      for (const source of node.src)
        for (const origin of origins[source]) addEdge(origin, item, !this.items.has(source));
    });
  }
}

/** An item's ancestors and itself, from the root down. */
export const lineage = (item) => (item ? [...lineage(item.parent), item] : []);

/** Where a value is filed. Exporters often keep a model's structure only in the names of its nodes. */
export function pathOf({ name, node, fused, maker }) {
  const depth = (text) => splitName(text).length;
  const origin = fused ? maker : node; // A kernel's main node may have another value than the kernel's result.
  return origin && depth(origin) > depth(name) ? origin : name;
}

const newGroup = (id, label) => ({ id, label, children: [], edges: new Map() });

/** `/encoder/layer.3/Add` and `encoder.layer.3.Add` both give encoder, layer.3, Add. */
const splitName = (name) => name.split(name.includes("/") ? "/" : /\.(?!\d)/).filter(Boolean);

/** A group of one is replaced by what it holds. */
function simplify(item) {
  if (!item.children) return item;
  item.children = item.children.map(simplify);
  if (item.children.length > 1) return item;
  return Object.assign(item.children[0], { label: `${item.label}/${item.children[0].label}` });
}

/** At the top, the model's parts stay in view, and a crowd of single values among them goes into one group. */
function gatherLoose({ children }) {
  const loose = children.filter((child) => !child.children);
  if (loose.length <= MAX_CHILDREN / 2 || children.length <= MAX_CHILDREN || loose.length === children.length) return children;
  return [{ ...newGroup(OTHERS, "other values"), children: loose }, ...children.filter((child) => child.children)];
}

function finish(group) {
  if (group.children.length > MAX_CHILDREN) group.children = gatherLayers(group);
  if (group.children.length > MAX_CHILDREN) group.children = splitIntoRuns(group);
  for (const child of group.children) {
    child.parent = group;
    if (child.children) finish(child);
  }
  group.members = group.children.flatMap((child) => child.members).sort((a, b) => a - b);
}

/** The many layers of a deep model go into a few runs, and what comes before and after them stays in view. */
function gatherLayers({ id, children }) {
  const layers = children.filter((child) => child.children && /(^|\.)\d+$/.test(child.label));
  if (layers.length <= MAX_CHILDREN / 2) return children;
  const runs = splitIntoRuns({ id: `${id}/ layers`, children: layers }, MAX_RUNS - 1);
  for (const run of runs) run.label += ` ${run.children.at(-1).label}`;
  return children.flatMap((child) => (child === layers[0] ? runs : layers.includes(child) ? [] : [child]));
}

/** Where names give too little structure (`add_12`), neighbours in the order of execution are grouped. */
function splitIntoRuns({ id, children }, count = Math.min(Math.ceil(children.length / MAX_CHILDREN), MAX_RUNS)) {
  const start = (i) => Math.round((i * children.length) / count);
  return Array.from({ length: count }, (_, i) => {
    const run = children.slice(start(i), start(i + 1));
    return { ...newGroup(`${id}/ run ${i}`, `${run[0].label} …`), children: run, isRun: true };
  });
}

/** An edge belongs to the innermost group that holds both its ends, and joins two children of that group. */
function addEdge(source, target, plumbing) {
  const [up, down] = [lineage(source), lineage(target)];
  const depth = up.findIndex((item, i) => item !== down[i]);
  const { children, edges } = up[depth].parent;
  const [from, to] = [children.indexOf(up[depth]), children.indexOf(down[depth])];
  const key = `${from} ${to}`;
  edges.set(key, { from, to, plumbing: plumbing && (edges.get(key)?.plumbing ?? true) });
}
