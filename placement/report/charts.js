"use strict";
// The timeline and memory charts.

const [UNIT, PER_SECOND] = data.latency < 1e-3 ? [" us", 1e6] : data.latency < 1 ? [" ms", 1e3] : [" s", 1];
const timeAxis = () => ({
  range: [0, data.latency * PER_SECOND || 1],
  ticksuffix: UNIT,
  exponentformat: "none",
  tickangle: 0,
  nticks: narrow.matches ? 4 : 0,
  zeroline: false,
});

const events = [...data.stages, ...data.transfers];
const isStage = (event) => event.device !== null;

function drawTimeline() {
  const links = [...new Set(data.transfers.map((transfer) => transfer.track))].sort();
  const tracks = [...used.map((device) => device.name), ...links];
  const rowOf = new Map(tracks.map((track, row) => [track, row]));
  const colour = (event) => (isStage(event) ? data.devices[event.device].colour : "#c0392b");
  const describe = (event) => {
    const lines = [
      `${event.name}, ${event.track}`,
      isStage(event) && `${counted(event.ops.length, "op")}: ${tail(contentsOf(event.ops).join(" – "), 60)}`,
      `predicted ${time(event.end - event.start)}, from ${time(event.start)}`,
      event.critical && "on the critical path",
    ];
    return lines.filter(Boolean).map(plain).join("<br>");
  };
  const bars = {
    type: "bar",
    orientation: "h",
    y: events.map((event) => rowOf.get(event.track)),
    base: events.map((event) => event.start * PER_SECOND),
    x: events.map((event) => (event.end - event.start) * PER_SECOND),
    width: events.map((event) => (isStage(event) ? 0.7 : 0.45)),
    hovertext: events.map(describe),
    hoverinfo: "text",
    marker: {
      color: events.map((event) => tint(colour(event), event.critical ? 1 : 0.3)),
      line: { width: 1, color: events.map((event) => tint(colour(event), event.critical ? 1 : 0.6)) },
    },
  };
  // Unseen points, by which the pointer finds a bar that is too thin to hit.
  const handles = {
    mode: "none",
    x: events.map((event) => ((event.start + event.end) / 2) * PER_SECOND),
    y: bars.y,
    hovertext: bars.hovertext,
    hoverinfo: "text",
  };
  const steps = data.path;
  const path = {
    mode: "lines",
    x: steps.flatMap((step) => [step.start * PER_SECOND, step.end * PER_SECOND]),
    y: steps.flatMap((step) => [rowOf.get(step.track), rowOf.get(step.track)]),
    line: { color: INK, width: steps.length > 60 ? 0.7 : 1.5 },
    hoverinfo: "skip",
  };
  const height = 36 + tracks.length * (tracks.length > 8 ? 22 : 30);
  const layout = { height, barmode: "overlay", hoverdistance: 8, xaxis: timeAxis(), yaxis: rowAxis(tracks) };
  return draw("timeline", [bars, handles, path], layout);
}

// Where every device has a limit, the axis is the share of it, so that a small device shows beside a large one.
function drawMemory() {
  if (!byId("memory")) return null; // a language model has a table instead
  const asShare = used.every((device) => device.limit);
  const scaled = (device, bytes) => (asShare ? (100 * bytes) / device.limit : bytes);
  const peak = largest(used.map((device) => scaled(device, device.peak)));
  const traces = used.flatMap((device) => {
    const [times, bytes] = data.memory[device.index];
    const shared = { mode: "lines", name: plain(device.name), legendgroup: String(device.index), hoverinfo: "text" };
    const held = {
      ...shared,
      x: times.map((seconds) => seconds * PER_SECOND),
      y: bytes.map((amount) => scaled(device, amount)),
      hovertext: bytes.map((amount) => `${shared.name}: predicted ${size(amount)}`),
      line: { shape: "hv", color: device.colour, width: 1.5 },
    };
    const top = scaled(device, device.limit);
    if (device.limit === null || top > 3 * peak) return [held];
    const limit = { ...shared, x: timeAxis().range, y: [top, top], showlegend: false };
    const hovertext = `${shared.name}: limit ${size(device.limit)}`;
    return [held, { ...limit, hovertext, line: { dash: "dash", color: asShare ? INK : device.colour, width: 1 } }];
  });
  byId("memory-scale").textContent = [
    asShare ? "Each is a share of its device's limit." : "",
    traces.length > used.length ? "A dashed line is a limit." : "",
  ].join(" ");
  const ticks = asShare ? { ticksuffix: "%", exponentformat: "none" } : { tickformat: "~s", ticksuffix: "B" };
  return draw("memory", traces, {
    height: 230,
    margin: { ...margin(), t: 26 },
    showlegend: true,
    xaxis: timeAxis(),
    yaxis: { rangemode: "tozero", fixedrange: true, automargin: true, ...ticks },
  });
}

// Zooming into a span of time on one chart shows it on the other.
function linkTime(source, target) {
  byId(source).on("plotly_relayout", () => {
    const [wanted, shown] = [source, target].map((id) => byId(id).layout.xaxis.range);
    if (String(wanted) !== String(shown)) Plotly.relayout(target, { "xaxis.range": [...wanted] });
  });
}
