"use strict";
// The graph, at the level of detail that the zoom leaves room for: groups, then dots, then named ops.

const columnCount = largest(ops.column) + 1;
const BOX_PIXELS = 84; // the least width of a labelled box, with its gap
const READABLE_PIXELS = 160; // a width at which most names fit
const GROUP_PIXELS = 150;
const DOT_PIXELS = 10;
const LETTER_PIXELS = 8.2; // of a column's width, for each letter of its box's label
const FOUND = "#ffe34d";

let nextRow = 0;
const bands = new Map(
  used.map((device) => {
    const rows = largest(everyOp.filter((op) => ops.device[op] === device.index).map((op) => ops.row[op])) + 1;
    const band = { ...device, top: nextRow, rows };
    nextRow += rows + 0.45;
    return [device.index, band];
  }),
);
const rowOf = (op) => bands.get(ops.device[op]).top + ops.row[op];

const view = { from: -0.5, to: columnCount - 0.5, matches: [], chosen: -1, nodes: [], grouped: false, colouring: "device" };
const widthPixels = () => Math.max(GROUP_PIXELS, byId("graph").clientWidth);
const rowPixels = () => (view.grouped ? 84 : 40);

const confidenceOf = (members) => members.reduce((least, op) => Math.min(least, policy.confidence[op]), 1);

// Colours by the shard or group of each op, where -1 is none.
function byMembership(numbers, noun, legend) {
  const held = (node) => [...new Set(node.members.map((op) => numbers[op]))].filter((number) => number >= 0);
  return {
    colour: (node) => (held(node).length === 1 ? data.palette[held(node)[0] % data.palette.length] : "#98a2b0"),
    strength: () => 0.4,
    figure: (node) => (held(node).length === 1 ? `${noun} ${held(node)[0]}` : held(node).length ? counted(held(node).length, noun) : "shared"),
    legend: () => legend,
  };
}

// A node's colour and how strongly it fills the box, its label's last line, and a sentence that explains them.
const COLOURINGS = {
  device: {
    colour: (node) => bands.get(node.device).colour,
    strength: (node, busiest) => (view.grouped ? 0.1 + (0.4 * node.seconds) / busiest : 0.22),
    figure: (node) => time(node.seconds),
    legend: () => (view.grouped ? "Darker ones take longer." : ""),
  },
  shard: byMembership(data.shards, "shard", "Grey is a mix of shards, or what they share."),
  group: byMembership(policy?.groups, "group", "The policy placed each of its groups as one. Colours repeat, and a mix is grey."),
  confidence: {
    colour: () => "#d55e00",
    strength: (node) => 0.08 + 0.72 * (1 - confidenceOf(node.members)),
    figure: (node) => `${node.members.length > 1 ? "least " : ""}${percent(confidenceOf(node.members))} sure`,
    legend: () => `Darker is less sure: the figure is the probability that the policy gave ${view.grouped ? "the device of the box's least sure op" : "the chosen device"}.`,
  },
};

function opNode(op, letters) {
  const stage = data.stages[ops.stage[op]];
  const lines = [ops.name[op], `${ops.type[op]} on ${stage.track}, in ${stage.name}`, `predicted ${time(ops.seconds[op])}`];
  const place = { x: ops.column[op], y: rowOf(op) };
  return { members: [op], device: ops.device[op], ...place, seconds: ops.seconds[op], label: [tail(ops.name[op], letters)], lines };
}

// A group is a device's ops within `span` columns.
function groupNodes(visible, span, letters) {
  const slot = (op) => Math.floor((ops.column[op] + 0.5) / span);
  const groups = Map.groupBy(visible, (op) => `${ops.device[op]} ${slot(op)}`);
  return [...groups.values()].map((members) => {
    const device = ops.device[members[0]];
    const seconds = total(members.map((op) => ops.seconds[op]));
    const [contents, count] = [contentsOf(members), counted(members.length, "op")];
    const names = contents.map((name, at) => (at ? `to ${tail(name, letters - 3)}` : tail(name, letters)));
    const label = [...names, mainTypes(members, letters), count];
    const lines = [contents.join(" – "), mainTypes(members, 60), `${count} on ${bands.get(device).name}, predicted ${time(seconds)}`];
    const place = { x: (slot(members[0]) + 0.5) * span - 0.5, y: [...bands.keys()].indexOf(device) * 1.25 };
    return { members, device, ...place, seconds, span, label, lines };
  });
}

// The points of a line between two nodes. Between boxes it keeps to the gaps, so that it touches no third one.
function route(a, b, step, boxed) {
  const half = boxed ? 0.42 * step : 0;
  const curve = (x0, y0, x1, y1) =>
    Array.from({ length: 13 }, (_, i) => i / 12).map((t) => [x0 + (x1 - x0) * t, y0 + (y1 - y0) * t * t * (3 - 2 * t)]);
  if (a.x === b.x) {
    const gap = Math.abs(a.y - b.y) > 1.5 ? a.x - 0.46 * step : a.x;
    return [[a.x, a.y], [gap, a.y], [gap, b.y], [b.x, b.y]];
  }
  const [from, to] = [a.x + half, b.x - half];
  if (b.x - a.x < 1.5 * step || (!boxed && a.y !== b.y)) return curve(from, a.y, to, b.y);
  const [gutter, turn] = [a.y + (b.y > a.y ? 0.46 : -0.46), boxed ? 0.16 * step : 0.7];
  return [...curve(from, a.y, from + turn, gutter), ...curve(to - turn, gutter, to, b.y)];
}

// Lines that stay on a device, lines that cross to another, and those of the chosen op.
function edgeTraces(nodeOf, step, boxed) {
  const styles = [{ color: "#98a2b0", width: 1 }, { color: "#c0392b", width: 1 }, { color: INK, width: 2 }];
  const traces = styles.map((line) => ({ mode: "lines", x: [], y: [], line, hoverinfo: "skip", zorder: -1 }));
  const drawn = new Set();
  for (const edge of data.edges) {
    if (!edge.some((op) => nodeOf.has(op))) continue;
    const [a, b] = edge.map((op) => nodeOf.get(op) ?? (view.grouped ? null : opNode(op, 1)));
    if (!a || !b || a === b) continue;
    const key = `${a.members[0]} ${b.members[0]}`;
    if (drawn.has(key)) continue;
    drawn.add(key);
    const trace = traces[!view.grouped && edge.includes(view.chosen) ? 2 : Number(a.device !== b.device)];
    for (const [x, y] of [...route(a, b, step, boxed), [null, null]]) {
      trace.x.push(x);
      trace.y.push(y);
    }
  }
  return traces;
}

function nodeTrace(nodes, step, boxed) {
  const [matched, colouring] = [new Set(view.matches), COLOURINGS[view.colouring]];
  const busiest = largest(nodes.map((node) => node.seconds)) || 1;
  const isChosen = (node) => node.members.includes(view.chosen);
  const fill = (node) => {
    if (node.members.some((op) => matched.has(op))) return FOUND;
    const solid = !boxed && view.colouring !== "confidence";
    return tint(colouring.colour(node), solid ? 1 : colouring.strength(node, busiest));
  };
  const line = {
    color: nodes.map((node) => (isChosen(node) ? INK : colouring.colour(node))),
    width: nodes.map((node) => (isChosen(node) ? 3 : 1)),
  };
  const hover = (node) => [...node.lines, ...(view.colouring === "device" ? [] : [colouring.figure(node)])];
  const shared = {
    y: nodes.map((node) => node.y),
    hovertext: nodes.map((node) => hover(node).map((text) => plain(tail(text, narrow.matches ? 40 : 100))).join("<br>")),
    hoverinfo: "text",
    marker: { color: nodes.map(fill), line },
  };
  if (!boxed) {
    return { ...shared, mode: "markers", x: nodes.map((node) => node.x), marker: { ...shared.marker, size: 7 } };
  }
  return {
    ...shared,
    type: "bar",
    orientation: "h",
    base: nodes.map((node) => node.x - 0.42 * step),
    x: nodes.map(() => 0.84 * step),
    width: view.grouped ? 0.9 : 0.8,
    text: nodes.map((node) => [...node.label, colouring.figure(node)].map(plain).join("<br>")),
    textposition: "inside",
    insidetextanchor: "middle",
    constraintext: "none",
    textangle: 0,
    textfont: { size: 11, color: INK },
  };
}

// Each device's band, with its name above it, where it takes no width from the ops.
function laneLayout() {
  const lanes = [...bands.values()].map((band, at) => (view.grouped ? { ...band, top: at * 1.25, rows: 1 } : band));
  const [start, end] = [-0.5 - 18 / rowPixels(), lanes.at(-1).top + lanes.at(-1).rows - 0.5];
  const across = { type: "rect", layer: "below", xref: "paper", x0: 0, x1: 1, line: { width: 0 } };
  const above = { xref: "paper", x: 0, xanchor: "left", yanchor: "bottom", showarrow: false, borderpad: 0 };
  return {
    height: (end - start) * rowPixels(),
    yaxis: { range: [end, start], visible: false, fixedrange: true },
    shapes: lanes.map((lane) => ({ ...across, y0: lane.top - 0.5, y1: lane.top + lane.rows - 0.5, fillcolor: tint(lane.colour, 0.07) })),
    annotations: lanes.map((lane) => ({ ...above, y: lane.top - 0.5, text: plain(tail(lane.name, 40)), bgcolor: "white" })),
  };
}

function drawGraph() {
  const pixels = widthPixels() / (view.to - view.from); // of one column
  const step = pixels < DOT_PIXELS ? (view.to - view.from) / Math.floor(widthPixels() / GROUP_PIXELS) : 1;
  const boxed = step > 1 || pixels >= BOX_PIXELS;
  const letters = Math.floor((step * pixels) / LETTER_PIXELS);
  const visible = everyOp.filter((op) => ops.column[op] > view.from - 2 * step && ops.column[op] < view.to + 2 * step);
  view.grouped = step > 1;
  view.nodes = view.grouped ? groupNodes(visible, step, letters) : visible.map((op) => opNode(op, letters));
  const nodeOf = new Map(view.nodes.flatMap((node) => node.members.map((op) => [op, node])));
  byId("level").textContent = view.grouped
    ? "Each box is a run of ops; click one to open it."
    : `Each ${boxed ? "box" : "dot"} is an op. Click one for its details, and drag to move.`;
  byId("legend").textContent = COLOURINGS[view.colouring].legend();
  return draw("graph", [nodeTrace(view.nodes, step, boxed), ...edgeTraces(nodeOf, step, boxed)], {
    margin: { l: 0, r: 0, t: 0, b: 0 },
    dragmode: "pan",
    barmode: "overlay",
    xaxis: { range: [view.from, view.to], visible: false },
    ...laneLayout(),
  });
}

function show(centre, span) {
  const width = Math.min(columnCount, Math.max(1, span));
  view.from = Math.max(-0.5, Math.min(centre - width / 2, columnCount - 0.5 - width));
  view.to = view.from + width;
  return drawGraph();
}

const zoom = (factor) => show((view.from + view.to) / 2, (view.to - view.from) / factor);
const readableColumns = () => Math.max(1, Math.floor(widthPixels() / READABLE_PIXELS));

// Zooms in far enough to read the op's name, and scrolls the frame to its row.
function showOp(op) {
  const span = Math.min(Math.round(view.to - view.from), readableColumns());
  const drawn = show(ops.column[op] + (span % 2 ? 0 : 0.5), span); // whole columns, so that no name is cut
  const frame = byId("graph-frame");
  frame.scrollTop = 18 + (rowOf(op) + 0.5) * rowPixels() - frame.clientHeight / 2;
  return drawn;
}
