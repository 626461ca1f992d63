// The viewer's state, and what each frame and each control does to it.

import { GRADIENT, METRICS, Scale } from "./colour.js";
import { byId, formatCount, html, show } from "./dom.js";
import { Drawing } from "./drawing.js";
import { Graph, lineage } from "./graph.js";
import { chooseOverview, layOut } from "./layout.js";
import { describeMatches, describeNode, describeRun } from "./panel.js";
import { Runs } from "./runs.js";
import { watch } from "./stream.js";
import { Viewport } from "./viewport.js";

const LAYER = "(layer|block|blk|(?<![a-z])h)"; // What models call their repeated parts.

const address = new URLSearchParams(location.search);
const viewport = new Viewport(byId("graph"), byId("scene"));
const pinned = new Set(); // Names of plumbing and weights that are drawn after all, because someone went to them.
let open = new Set(); // Ids of the open groups.
let selected = null; // A name.
let paused = false;
let pressed = false; // Nothing moves between a press and its click.
let streamState = null; // Why no frames are coming, if they are not.
let query, connection, runs, pendingUpdate;
let shown, frame, firstNan, graph, drawing; // What is on the screen, which falls behind `runs` while paused.

function connect() {
  query = new URLSearchParams({ filter: byId("filter").value, mode: byId("mode").value });
  if (address.has("token")) query.set("token", address.get("token"));
  history.replaceState(null, "", `?${query}`);
  connection?.abort();
  connection = new AbortController();
  shown = runs = new Runs();
  frame = firstNan = graph = drawing = null;
  for (const id of ["scene", "matches", "details"]) byId(id).replaceChildren();
  pinned.clear();
  paintAlarm();
  setPaused(false);
  watch(query, connection.signal, { onFrame, onState, onOpen });
}

/** A new stream may be of another model, to which the banner and the history would not apply. */
function onOpen() {
  runs = new Runs();
  update();
}

function onState(message) {
  streamState = message;
  paintStatus();
}

function onFrame(newest) {
  runs.add(newest);
  streamState = null;
  // However fast frames come, only the newest is drawn.
  cancelAnimationFrame(pendingUpdate);
  if (!paused) pendingUpdate = requestAnimationFrame(update);
}

function update() {
  if (paused || pressed) return;
  shown = runs;
  frame = runs.frame ?? frame;
  firstNan = runs.firstNan;
  paintAlarm(); // It takes room from the graph, so it comes before the layout.
  if (!frame) return;
  // A row look-up is plumbing, and yet it is where a NaN in an embedding table first shows.
  if (firstNan) pinned.add(firstNan.name);
  if (!graph?.fits(frame.nodes) || graph.hides(firstNan?.name)) {
    const isFirst = !graph;
    graph = new Graph(frame.nodes, pinned);
    if (isFirst) showOverview();
    else draw();
  }
  paintStatus();
  paint();
}

function showOverview() {
  open = chooseOverview(graph.root, viewport.room);
  draw();
  viewport.fit(drawing);
}

function draw() {
  drawing = new Drawing(byId("scene"), layOut(graph.root, open), frame.nodes, onClick);
}

/** Everything that can change without a new layout. */
function paint() {
  if (!drawing) return;
  const metric = METRICS[byId("metric").value];
  const scale = new Scale(metric, frame.nodes);
  drawing.paint(frame.nodes, scale);
  byId("low").textContent = `${metric.name} ${metric.format(scale.low)}`;
  byId("high").textContent = metric.format(scale.high);
  drawing.mark("first-nan", itemsNear([graph.positions.get(firstNan?.name)]));
  paintMatches();
  paintSelection(metric);
}

const itemsNear = (positions) => positions.map((position) => graph.itemNear(position));
const nodesAt = (positions) => positions.map((position) => frame.nodes[position]);

/** Once there is a graph, it stays for study, and news of the stream keeps out of its way. */
function paintStatus() {
  const progress = frame && `run ${formatCount(frame.seq)} · ${formatCount(shown.dropped)} dropped`;
  byId("notice").textContent = !frame ? streamState : frame.nodes.length ? "" : "The filter matches no value.";
  byId("status").textContent = frame && (streamState ?? progress);
  byId("status").classList.toggle("live", Boolean(frame) && !streamState && !paused);
}

function paintAlarm() {
  byId("alarm").hidden = !firstNan;
  if (!firstNan) return;
  const when = firstNan.seq === frame.seq ? "" : ` of run ${formatCount(firstNan.seq)}`;
  const title = `First ${firstNan.kind}${when}${query.get("filter") ? " among the filtered values" : ""}`;
  show(byId("alarm"), html("b", {}, title), html("code", {}, firstNan.name), html("u", {}, "Go to it"));
}

const searchText = () => byId("search").value.trim().toLowerCase();

function findMatches() {
  const text = searchText();
  if (!text || !frame) return [];
  // Each word must be there. A number after a word belongs to it, so "layer 3" finds neither layer.13 nor Add_3.
  const escaped = (word) => word.replace(/[^\w\s]/g, "\\$&");
  const pattern = (term) => {
    const [word, number] = term.split(/\s+/);
    if (number === undefined) return new RegExp(escaped(word));
    const isLayer = new RegExp(`^${LAYER}s?$`).test(word);
    return new RegExp(`${isLayer ? LAYER : escaped(word)}s?[\\W_]*${number}(?!\\d)`);
  };
  const words = text.match(/\S+(\s+\d+\b)?/g).map(pattern);
  return frame.nodes.flatMap(({ name, op, node }, position) =>
    words.every((word) => word.test(`${name} ${node ?? ""} ${op}`.toLowerCase())) ? [position] : [],
  );
}

function paintMatches() {
  const matches = findMatches();
  drawing.mark("match", itemsNear(matches));
  show(byId("matches"), ...(searchText() ? describeMatches(nodesAt(matches)) : []));
}

function paintSelection(metric) {
  const position = graph.positions.get(selected);
  const node = frame.nodes[position];
  const [sources, readers] = node ? [node.src, graph.readers[position]] : [[], []];
  drawing.mark("selected", itemsNear([position]));
  drawing.mark("neighbour", itemsNear([...sources, ...readers]));
  const context = { sources: nodesAt(sources), readers: nodesAt(readers), history: shown.history(selected), metric };
  const run = { typical: (each) => shown.typical(each, metric), unfused: query.get("mode") === "values" };
  show(byId("details"), ...(node ? describeNode(node, context) : describeRun(frame, metric, run)));
}

function onClick(item) {
  if (item.children) toggle(item);
  else selected = frame.nodes[item.position].name;
  paint();
}

function toggle(group) {
  const before = drawing.viewOf(group);
  if (!open.delete(group.id)) open.add(group.id);
  draw();
  viewport.follow(before, drawing.viewOf(group));
}

function goTo(name) {
  const position = graph?.positions.get(name);
  if (position === undefined) return;
  if (graph.hides(name)) graph = new Graph(frame.nodes, pinned.add(name));
  const item = graph.items.get(position);
  for (const group of lineage(item.parent)) open.add(group.id);
  selected = name;
  draw();
  paint();
  viewport.focus(drawing.viewOf(item));
}

function goToNextMatch() {
  const names = nodesAt(findMatches()).map((node) => node.name);
  goTo(names[(names.indexOf(selected) + 1) % names.length]);
}

function setPaused(value) {
  if (value) {
    update();
    shown = shown.snapshot();
  }
  paused = value;
  byId("pause").setAttribute("aria-pressed", paused);
  if (!paused) update();
  paintStatus();
}

function deselect() {
  selected = null;
  paint();
}

function release() {
  pressed = false;
  pendingUpdate = requestAnimationFrame(update); // That comes after the click.
}

function onKey(event) {
  if (event.key === "Escape") {
    deselect();
  } else if (event.key === "/" && !event.target.matches("input")) {
    event.preventDefault();
    byId("search").select();
  }
}

function onOverview() {
  if (!graph) return;
  showOverview();
  paint();
}

const on = (id, type, listener) => byId(id).addEventListener(type, listener);
on("filter", "keydown", (event) => event.key === "Enter" && connect());
on("mode", "change", connect);
on("metric", "change", paint);
on("search", "input", paint);
on("search", "keydown", (event) => event.key === "Enter" && goToNextMatch());
on("pause", "click", () => setPaused(!paused));
on("alarm", "click", () => goTo(firstNan.name));
on("overview", "click", onOverview);
on("fit", "click", () => drawing && viewport.fit(drawing));
for (const id of ["matches", "details"]) on(id, "click", (event) => goTo(event.target.closest(".link")?.dataset.name));
addEventListener("keydown", onKey);
addEventListener("pointerdown", (event) => (pressed = Boolean(event.target.closest("aside"))));
for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => pressed && release());
on("graph", "click", (event) => !event.target.closest(".box") && !viewport.dragged && event.target.isConnected && deselect());

byId("filter").value = address.get("filter") ?? "";
byId("mode").value = address.get("mode") === "kernels" ? "kernels" : "values";
byId("ramp").style.background = GRADIENT;
connect();
