"use strict";
// The graph, at the level of detail that the zoom leaves room for: groups, then dots, then named ops.

const ops = data.ops;
const everyOp = ops.name.map((_, op) => op);
const columnCount = largest(ops.column) + 1;
const BOX_PIXELS = 84; // the least width of a labelled box, with its gap
const GROUP_PIXELS = 104;
const DOT_PIXELS = 10;
const FOUND = "#ffe34d";

let nextRow = 0;
const bands = new Map(
  used.map((device) => {
    const rows = largest(everyOp.filter((op) => ops.device[op] === device.index).map((op) => ops.row[op])) + 1;
    const band = { ...device, top: nextRow, rows, middle: nextRow + (rows - 1) / 2 };
    nextRow += rows + 0.25;
    return [device.index, band];
  }),
);
const rowPixels = Math.max(38, Math.min(48, 520 / nextRow));

const view = { from: -0.5, to: columnCount - 0.5, matches: [], turn: -1, chosen: -1, nodes: [], grouped: false };
const widthPixels = () => Math.max(2 * GROUP_PIXELS, byId("graph").clientWidth - MARGIN.l - MARGIN.r);

function describeOp(op) {
  const stage = data.stages[ops.stage[op]];
  return [
    ops.name[op],
    `${ops.type[op]} on ${stage.track}, in ${stage.name}${stage.critical ? " (critical)" : ""}`,
    `predicted ${time(ops.seconds[op])}, weights ${size(ops.weights[op])}, output ${size(ops.output[op])}`,
  ];
}

function opNode(op, length) {
  const y = bands.get(ops.device[op]).top + ops.row[op];
  const label = `${plain(tail(ops.name[op], length))}<br>${time(ops.seconds[op])}`;
  return { members: [op], device: ops.device[op], x: ops.column[op], y, label, lines: describeOp(op) };
}

// The path that all the names share, or else the type that takes the most time.
function groupTitle(members) {
  let scope = ops.name[members[0]].split("/").slice(0, -1);
  const seconds = new Map();
  for (const op of members) {
    const parts = ops.name[op].split("/");
    const differs = scope.findIndex((part, at) => part !== parts[at]);
    if (differs >= 0) scope = scope.slice(0, differs);
    seconds.set(ops.type[op], (seconds.get(ops.type[op]) ?? 0) + ops.seconds[op]);
  }
  return scope.filter(Boolean).join("/") || [...seconds].sort((a, b) => b[1] - a[1])[0][0] + (seconds.size > 1 ? " etc." : "");
}

// A group is a device's ops within `span` columns.
function groupNodes(visible, span) {
  const slot = (op) => Math.floor((ops.column[op] + 0.5) / span);
  const groups = Map.groupBy(visible, (op) => `${ops.device[op]} ${slot(op)}`);
  return [...groups.values()].map((members) => {
    const device = ops.device[members[0]];
    const seconds = members.reduce((sum, op) => sum + ops.seconds[op], 0);
    const [title, count] = [groupTitle(members), counted(members.length, "op")];
    const label = `${plain(tail(title, 13))}<br>${count}<br>${time(seconds)}`;
    const lines = [title, `${count} on ${bands.get(device).name}, predicted ${time(seconds)}`];
    const place = { x: (slot(members[0]) + 0.5) * span - 0.5, y: [...bands.keys()].indexOf(device) * 1.25 };
    return { members, device, ...place, seconds, span, label, lines };
  });
}

// The points of a line between two nodes. Between boxes it keeps to the gaps, so that it touches no third one.
function route(a, b, step, boxed) {
  const half = boxed ? 0.4 * step : 0;
  const curve = (x0, y0, x1, y1) =>
    Array.from({ length: 13 }, (_, i) => i / 12).map((t) => [x0 + (x1 - x0) * t, y0 + (y1 - y0) * t * t * (3 - 2 * t)]);
  if (a.x === b.x) {
    const gap = Math.abs(a.y - b.y) > 1.5 ? a.x - 0.46 * step : a.x;
    return [[a.x, a.y], [gap, a.y], [gap, b.y], [b.x, b.y]];
  }
  const [from, to] = [a.x + half, b.x - half];
  if (b.x - a.x < 1.5 * step || (!boxed && a.y !== b.y)) return curve(from, a.y, to, b.y);
  const [gutter, turn] = [a.y + (b.y > a.y ? 0.46 : -0.46), boxed ? 0.2 * step : 0.7];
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
  const matched = new Set(view.matches);
  const busiest = largest(nodes.map((node) => node.seconds ?? 0)) || 1;
  const isChosen = (node) => node.members.includes(view.chosen);
  const fill = (node) => {
    if (node.members.some((op) => matched.has(op))) return FOUND;
    const strength = view.grouped ? 0.1 + (0.5 * node.seconds) / busiest : 0.22;
    return tint(bands.get(node.device).colour, boxed ? strength : 1);
  };
  const line = {
    color: nodes.map((node) => (isChosen(node) ? INK : bands.get(node.device).colour)),
    width: nodes.map((node) => (isChosen(node) ? 3 : 1)),
  };
  const shared = {
    y: nodes.map((node) => node.y),
    hovertext: nodes.map((node) => node.lines.map((text) => plain(tail(text, 100))).join("<br>")),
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
    base: nodes.map((node) => node.x - 0.4 * step),
    x: nodes.map(() => 0.8 * step),
    width: 0.78,
    text: nodes.map((node) => node.label),
    textposition: "inside",
    insidetextanchor: "middle",
    textangle: 0,
    textfont: { size: 11, color: INK },
  };
}

function drawGraph() {
  const pixels = widthPixels() / (view.to - view.from); // of one column
  const step = pixels < DOT_PIXELS ? (view.to - view.from) / Math.floor(widthPixels() / GROUP_PIXELS) : 1;
  const boxed = step > 1 || pixels >= BOX_PIXELS;
  const visible = everyOp.filter((op) => ops.column[op] > view.from - 2 * step && ops.column[op] < view.to + 2 * step);
  view.grouped = step > 1;
  view.nodes = view.grouped ? groupNodes(visible, step) : visible.map((op) => opNode(op, Math.floor(pixels / 8.5)));
  const nodeOf = new Map(view.nodes.flatMap((node) => node.members.map((op) => [op, node])));
  const lanes = [...bands.values()].map((band, at) => {
    return view.grouped ? { ...band, top: at * 1.25, middle: at * 1.25, rows: 1 } : band;
  });
  const end = lanes.at(-1).top + lanes.at(-1).rows - 0.5;
  byId("level").textContent = view.grouped
    ? "Each box is a group of ops, darker where it takes longer. Click one to open it."
    : `Each ${boxed ? "box" : "dot"} is an op. Click one for its details, and drag to move.`;
  return draw("graph", [nodeTrace(view.nodes, step, boxed), ...edgeTraces(nodeOf, step, boxed)], {
    height: 8 + (end + 0.5) * (view.grouped ? 62 : rowPixels),
    margin: { ...MARGIN, b: 4 },
    dragmode: "pan",
    barmode: "overlay",
    xaxis: { range: [view.from, view.to], visible: false },
    yaxis: rowAxis(lanes.map((lane) => lane.name), lanes.map((lane) => lane.middle), end),
    shapes: lanes.map((lane) => ({
      type: "rect",
      layer: "below",
      xref: "paper",
      x0: 0,
      x1: 1,
      y0: lane.top - 0.5,
      y1: lane.top + lane.rows - 0.5,
      fillcolor: tint(lane.colour, 0.05),
      line: { width: 0 },
    })),
  });
}

function show(centre, span) {
  const width = Math.min(columnCount, Math.max(3, span));
  view.from = Math.max(-0.5, Math.min(centre - width / 2, columnCount - 0.5 - width));
  view.to = view.from + width;
  return drawGraph();
}

const zoom = (factor) => show((view.from + view.to) / 2, (view.to - view.from) / factor);

function choose(op) {
  view.chosen = op;
  byId("details").hidden = false;
  byId("details").textContent = describeOp(op).join("\n");
  return show(ops.column[op], Math.min(view.to - view.from, widthPixels() / (1.6 * BOX_PIXELS)));
}

function search() {
  const wanted = byId("search").value.trim().toLowerCase();
  const has = (op) => ops.name[op].toLowerCase().includes(wanted) || ops.type[op].toLowerCase() === wanted;
  const isExact = (op) => Number(ops.name[op].toLowerCase() === wanted);
  view.matches = wanted ? everyOp.filter(has).sort((a, b) => isExact(b) - isExact(a)) : [];
  view.turn = -1;
  const found = view.matches.length ? `${counted(view.matches.length, "op")} found; Enter goes to the next` : "";
  byId("found").textContent = wanted && (found || "No op matches");
  return drawGraph();
}

drawGraph().then((chart) => {
  chart.on("plotly_relayout", (change) => {
    const [from, to] = chart.layout.xaxis.range;
    if (change["xaxis.autorange"]) show(0, columnCount);
    else show((from + to) / 2, to - from);
  });
  chart.on("plotly_click", (click) => {
    const node = view.nodes[click.points[0].pointIndex];
    if (view.grouped) show(node.x, 1.5 * node.span);
    else choose(node.members[0]);
  });
  byId("zoom-in").onclick = () => zoom(2);
  byId("zoom-out").onclick = () => zoom(0.5);
  byId("zoom-all").onclick = () => show(0, columnCount);
  byId("search").oninput = search;
  byId("search").onkeydown = (key) => {
    if (key.key !== "Enter" || !view.matches.length) return;
    view.turn = (view.turn + 1) % view.matches.length;
    byId("found").textContent = `${view.turn + 1} of ${view.matches.length}`;
    choose(view.matches[view.turn]);
  };
  for (const link of document.querySelectorAll("[data-op]")) link.onclick = () => void choose(+link.dataset.op);
  document.body.dataset.ready = "true";
});
