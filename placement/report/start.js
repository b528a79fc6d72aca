"use strict";
// Draws the page, and connects its controls.

function connectGraph(chart) {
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
  document.addEventListener("click", followOpLink);
  byId("search").oninput = startSearch;
  byId("search").onkeydown = onSearchKey;
  byId("graph-frame").onkeydown = onGraphKey;
  byId("colouring")?.addEventListener("change", (change) => {
    view.colouring = change.target.value;
    drawGraph();
  });
}

// A narrow screen has no room for the whole graph with its names, so it starts at the first ops.
const drawFirstView = () => show(0, narrow.matches ? readableColumns() : columnCount);

async function start() {
  makeStageTable();
  if (data.crossings.length) makeTransferTable();
  if (policy) makeDoubtTable();
  const [graph, timeline] = await Promise.all([drawFirstView(), drawTimeline(), drawMemory()]);
  connectGraph(graph);
  if (byId("memory")) {
    linkTime("timeline", "memory");
    linkTime("memory", "timeline");
  }
  timeline.on("plotly_click", (click) => showEvent(events[click.points[0].pointIndex]));
  byId("layers")?.addEventListener("keydown", onLayerKey);
  document.querySelectorAll(".js-plotly-plot").forEach(shareTouches);
  narrow.onchange = () => [view.chosen < 0 ? drawFirstView() : showOp(view.chosen), drawTimeline(), drawMemory()];
  document.body.dataset.ready = "true";
}

start();
