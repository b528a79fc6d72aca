"use strict";
// What the charts and tables share.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const used = data.devices.map((device, index) => ({ ...device, index })).filter((device) => device.ops);
const { ops, tensors, policy } = data;
const everyOp = ops.name.map((_, op) => op);
const narrow = matchMedia("(max-width: 640px)");
const INK = "#1c2430";

// Plotly reads labels as a kind of HTML, so users' names are escaped.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const tail = (text, length) => (text.length > length ? "…" + text.slice(1 - length) : text);
const head = (text, length) => (text.length > length ? text.slice(0, length - 1) + "…" : text);
const percent = (share) => `${Math.round(100 * share)}%`;
const total = (numbers) => numbers.reduce((a, b) => a + b, 0);
const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);

function time(seconds) {
  if (seconds > 0 && seconds < 1e-3) return `${(seconds * 1e6).toFixed(1)} us`;
  return seconds < 1 ? `${(seconds * 1e3).toFixed(2)} ms` : `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
}

function size(bytes) {
  const [unit, scale] = [["TB", 1e12], ["GB", 1e9], ["MB", 1e6], ["kB", 1e3]].find(([, s]) => bytes >= s) ?? ["B", 1];
  return `${Number((bytes / scale).toPrecision(4))} ${unit}`;
}

function tint(colour, strength) {
  const channels = [1, 3, 5].map((at) => 255 - (255 - parseInt(colour.slice(at, at + 2), 16)) * strength);
  return `rgb(${channels.map(Math.round).join(",")})`;
}

// An axis of named rows, the first on top.
function rowAxis(names, places = names.map((_, row) => row), end = names.length - 0.5) {
  const ticktext = names.map((name) => plain(tail(name, narrow.matches ? 15 : 20)));
  const look = { showgrid: false, zeroline: false, automargin: true };
  return { tickvals: places, ticktext, range: [end, -0.5], fixedrange: true, ...look };
}

// The charts share a left margin, so that their time axes line up.
const margin = () => ({ l: narrow.matches ? 56 : 120, r: narrow.matches ? 20 : 24, t: 4, b: 28, pad: 6 });

// Strings among the children become text, never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat(Infinity)) made.append(child);
  return made;
}

const separated = (items, separator = ", ") => items.flatMap((item, at) => (at ? [separator, item] : [item]));

function draw(id, traces, layout) {
  const shared = {
    font: { family: "system-ui, sans-serif", size: 12, color: INK },
    margin: margin(),
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: "white", bordercolor: "#b9c1cc", font: { color: INK }, align: "left" },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
  };
  const config = { displayModeBar: false, responsive: true, showTips: false, doubleClick: "reset", typesetMath: false };
  return Plotly.react(id, traces, { ...shared, ...layout }, config);
}
