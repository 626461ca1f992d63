// The contents of the side panel. A link to a node is a button with the node's name in `data-name`.

import { formatCount, formatMs, formatNumber, formatShape, html, svg } from "./dom.js";
import { pathOf } from "./graph.js";
import { hasNan, HISTORY_LENGTH, statsOf } from "./runs.js";

const MAX_LINKS = 40;
const MAX_RANKED = 12;
const CHART = { width: 268, height: 64, inset: 6 };
const LEAF_NAMES = { input: "Input", weight: "Weight", kv: "State", uncaptured: "Not captured" };

export function describeNode(node, { sources, readers, history, metric }) {
  return [
    html("h2", {}, LEAF_NAMES[node.leaf] ?? (node.fused ? `Result of a ${node.op} kernel` : node.op)),
    html("p", { class: "name" }, node.name),
    html("p", {}, `${node.type} ${formatShape(node.shape)} on ${node.buffer}`),
    ...(statsOf(node) ? [heading("Statistics"), statistics(statsOf(node), node.ms)] : []),
    ...(node.stats ? chart(history, metric) : []),
    ...(node.fused ? [heading("Nodes in this kernel"), ...node.fused.map((name) => html("p", { class: "name" }, name))] : []),
    ...links("Reads", sources),
    ...links("Read by", readers),
  ];
}

export function describeRun(frame, metric, { typical, unfused }) {
  const figures = new Map(frame.nodes.map((node) => [node, typical(node)]).filter(([, figure]) => figure > 0));
  const ranked = [...figures.keys()].sort((a, b) => figures.get(b) - figures.get(a));
  const caveat = "Times are those of an unfused plan. “Kernel boundaries” shows the real ones.";
  return [
    html("h2", {}, `${formatCount(frame.n_nodes - frame.n_leafs)} values`),
    html("p", {}, `Captured in ${formatMs(frame.t_capture_ms)}`),
    ...(unfused ? [html("p", {}, caveat)] : []),
    ...links(`Highest ${metric.name}`, ranked.slice(0, MAX_RANKED), (node) => metric.format(figures.get(node))),
    heading("Getting around"),
    html("p", {}, "Click a group to open or close it, and a node for its statistics. Drag to pan, and scroll to zoom."),
  ];
}

export const describeMatches = (nodes) =>
  nodes.length ? links(`Matches: ${nodes.length}`, nodes) : [heading("No matches")];

const heading = (text) => html("h3", {}, text);

function links(title, nodes, remark = (node) => node.leaf ?? node.op) {
  const link = (node) =>
    html(
      "button",
      { class: "link", "data-name": node.name, title: node.name },
      html("span", {}, html("bdi", {}, pathOf(node).replace(/_output_0$/, ""))),
      html("small", {}, remark(node)),
    );
  const more = nodes.length > MAX_LINKS ? [html("p", {}, `and ${formatCount(nodes.length - MAX_LINKS)} more`)] : [];
  return nodes.length ? [heading(title), ...nodes.slice(0, MAX_LINKS).map(link), ...more] : [];
}

function statistics(stats, ms) {
  const rows = [
    ...["min", "max", "mean", "rms"].map((name) => [name, formatNumber(stats[name], 5)]),
    ["elements", formatCount(stats.n)],
    ["zeros", formatCount(stats.n_zero)],
    ["NaN", formatCount(stats.n_nan), stats.n_nan > 0],
    ["inf", formatCount(stats.n_inf), stats.n_inf > 0],
    ...(ms === undefined ? [] : [["time", formatMs(ms)]]),
  ];
  const cells = rows.flatMap(([name, text, bad]) => [
    html("dt", {}, name),
    html("dd", bad ? { class: "bad" } : {}, text),
  ]);
  return html("dl", {}, ...cells);
}

/** A sparkline, with a tick under each run that had a NaN. */
function chart(history, metric) {
  const { width, height, inset } = CHART;
  const values = history.map(metric.of);
  const known = values.filter((value) => value != null);
  const [low, high] = [Math.min(...known), Math.max(...known)];
  const x = (i) => inset + (i * (width - 2 * inset)) / Math.max(history.length - 1, HISTORY_LENGTH / 6);
  const y = (value) => height - 2 * inset - (high > low ? (value - low) / (high - low) : 0.5) * (height - 3 * inset);
  const step = (value, i) => (values[i - 1] == null ? `M${x(i)} ${y(value)}h0` : `L${x(i)} ${y(value)}`);
  const line = values.map((value, i) => (value == null ? "" : step(value, i)));
  const ticks = history.map((sample, i) => (hasNan(sample) ? `M${x(i)} ${height - 2}v-4` : ""));
  return [
    heading(`History of ${metric.name}`),
    svg(
      "svg",
      { class: "sparkline", viewBox: `0 0 ${width} ${height}` },
      svg("path", { d: line.join("") }),
      svg("path", { class: "nan", d: ticks.join("") }),
    ),
    html("p", {}, known.length ? `${metric.format(low)} to ${metric.format(high)}` : "No finite values"),
  ];
}
