"use strict";
// The latency, timeline and memory charts.

const [UNIT, PER_SECOND] = data.latency < 1e-3 ? [" us", 1e6] : data.latency < 10 ? [" ms", 1e3] : [" s", 1];
const timeAxis = () => ({ range: [0, data.latency * PER_SECOND || 1], ticksuffix: UNIT, zeroline: false });

function drawLatency() {
  const options = data.options;
  const kinds = ["predicted", "measured"].filter((kind) => options.some((option) => option[kind] !== null));
  const traces = kinds.map((kind) => ({
    type: "bar",
    orientation: "h",
    name: kind,
    y: options.map((_, row) => row),
    x: options.map((option) => (option[kind] ?? 0) * PER_SECOND),
    text: options.map((option) => {
      if (option[kind] !== null) return time(option[kind]);
      return kind === "predicted" ? "breaks a limit" : "not measured";
    }),
    textposition: "outside",
    constraintext: "none",
    hoverinfo: "skip",
    marker: { color: kind === "measured" ? INK : "#aab4c2" },
  }));
  const longest = largest(traces.flatMap((trace) => trace.x)) || 1;
  return draw("latency", traces, {
    height: 60 + options.length * (12 + 14 * kinds.length),
    margin: { ...MARGIN, t: 26 },
    showlegend: true,
    bargap: 0.25,
    xaxis: { range: [0, longest * 1.25], ticksuffix: UNIT, fixedrange: true },
    yaxis: rowAxis(options.map((option) => option.label)),
  });
}

function drawTimeline() {
  const links = [...new Set(data.transfers.map((transfer) => transfer.track))].sort();
  const tracks = [...used.map((device) => device.name), ...links];
  const rowOf = new Map(tracks.map((track, row) => [track, row]));
  const events = [...data.stages, ...data.transfers];
  const isStage = (event) => event.device !== null;
  const colour = (event) => (isStage(event) ? data.devices[event.device].colour : "#c0392b");
  const describe = (event) => {
    const ops = isStage(event) && [...new Set([event.first, event.last])].map((op) => data.ops.name[op]);
    const lines = [
      `${event.name}, ${event.track}`,
      ops && `${counted(event.ops, "op")}: ${ops.join(" … ")}`,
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
  const steps = data.path;
  const path = {
    mode: "lines",
    x: steps.flatMap((step) => [step.start * PER_SECOND, step.end * PER_SECOND]),
    y: steps.flatMap((step) => [rowOf.get(step.track), rowOf.get(step.track)]),
    line: { color: INK, width: steps.length > 60 ? 0.7 : 1.5 },
    hoverinfo: "skip",
  };
  const height = 36 + tracks.length * (tracks.length > 8 ? 22 : 30);
  return draw("timeline", [bars, path], { height, barmode: "overlay", xaxis: timeAxis(), yaxis: rowAxis(tracks) });
}

function drawMemory() {
  const peak = largest(used.map((device) => device.peak));
  const traces = used.flatMap((device) => {
    const [times, bytes] = data.memory[device.index];
    const shared = { mode: "lines", name: plain(device.name), legendgroup: String(device.index), hoverinfo: "text" };
    const held = {
      ...shared,
      x: times.map((seconds) => seconds * PER_SECOND),
      y: bytes,
      hovertext: bytes.map((amount) => `${shared.name}: predicted ${size(amount)}`),
      line: { shape: "hv", color: device.colour, width: 1.5 },
    };
    if (device.limit === null || device.limit > 3 * peak) return [held];
    const limit = { ...shared, x: timeAxis().range, y: [device.limit, device.limit], showlegend: false };
    const hovertext = `${shared.name}: limit ${size(device.limit)}`;
    return [held, { ...limit, hovertext, line: { dash: "dash", color: device.colour, width: 1 } }];
  });
  return draw("memory", traces, {
    height: 230,
    margin: { ...MARGIN, t: 26 },
    showlegend: true,
    xaxis: timeAxis(),
    yaxis: { rangemode: "tozero", tickformat: "~s", ticksuffix: "B", fixedrange: true },
  });
}

// Zooming into a span of time on one chart shows it on the other.
function linkTime(source, target) {
  byId(source).on("plotly_relayout", () => {
    const [wanted, shown] = [source, target].map((id) => byId(id).layout.xaxis.range);
    if (String(wanted) !== String(shown)) Plotly.relayout(target, { "xaxis.range": [...wanted] });
  });
}

Promise.all([drawLatency(), drawTimeline(), drawMemory()]).then(() => {
  linkTime("timeline", "memory");
  linkTime("memory", "timeline");
});
