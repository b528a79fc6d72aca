"use strict";
// Choosing an op by link, search or key, and the details of the chosen one.

const planOrder = data.stages.flatMap((stage) => stage.ops);
const readersOf = tensors.name.map(() => []);
for (const op of everyOp) for (const tensor of ops.inputs[op]) readersOf[tensor].push(op);

function opLink(op, text = ops.name[op]) {
  const made = element("a", { href: "#graph-section" }, text);
  made.dataset.op = op;
  return made;
}

// Choosing an op replaces the details, perhaps with this link in them, so the focus has to move.
function followOpLink(click) {
  const op = click.target.closest("a[data-op]")?.dataset.op;
  if (op === undefined) return;
  click.preventDefault();
  choose(Number(op));
  byId("details").focus({ preventScroll: true });
}

function detailsOf(op) {
  const stage = data.stages[ops.stage[op]];
  const line = (id, ...parts) => element("p", { className: id }, parts);
  const elsewhere = (other) => (ops.device[other] === ops.device[op] ? "" : ` on ${bands.get(ops.device[other]).name}`);
  const inputs = ops.inputs[op].map((tensor) => {
    const maker = tensors.maker[tensor];
    const source = maker < 0 ? `model input ${tensors.name[tensor]}` : [opLink(maker), elsewhere(maker)];
    return [source, ` (size ${tensors.size[tensor]})`];
  });
  const readers = [...new Set(ops.outputs[op].flatMap((tensor) => readersOf[tensor]))];
  const onward = readers.map((reader) => [opLink(reader), elsewhere(reader)]);
  if (ops.outputs[op].some((tensor) => data.results.includes(tensor))) onward.push("the model's output");
  const figures = [
    `predicted ${time(ops.seconds[op])}`,
    `weights ${size(ops.weights[op])}`,
    ops.state[op] && `state ${size(ops.state[op])}`,
    ops.outputs[op].length && `output ${ops.outputs[op].map((tensor) => tensors.size[tensor]).join(" + ")}`,
  ];
  return [
    line("name", element("strong", {}, ops.name[op])),
    line("place", `${ops.type[op]} on ${stage.track}, in ${stage.name}${stage.critical ? " (critical)" : ""}`),
    line("figures", figures.filter(Boolean).join(", ")),
    ...(policy ? [line("policy", policyDetails(op))] : []),
    line("inputs", "Inputs: ", inputs.length ? separated(inputs) : "none"),
    line("readers", "Readers: ", onward.length ? separated(onward) : "none"),
  ];
}

function policyDetails(op) {
  const members = everyOp.filter((other) => policy.groups[other] === policy.groups[op]);
  const onclick = (click) => {
    click.preventDefault();
    view.matches = members;
    drawGraph();
  };
  const title = `group ${policy.groups[op]} (${counted(members.length, "op")})`;
  const mark = element("a", { href: "#graph-section", onclick }, title);
  return ["The policy put it in ", mark, `, with ${percent(policy.confidence[op])} confidence in this device`];
}

// Shown under the timeline, and not in the graph, so that the page holds still for a second click.
function showEvent(event) {
  let contents;
  if (isStage(event)) {
    contents = [`It has ${counted(event.ops.length, "op")}: `, separated(ends(event.ops).map((op) => opLink(op)), " to ")];
  } else {
    const readers = [...new Set(readersOf[event.tensor])].filter((op) => ops.device[op] === event.target);
    const maker = opLink(tensors.maker[event.tensor]);
    contents = [`Size ${tensors.size[event.tensor]}, from `, maker, " to ", separated(readers.map((op) => opLink(op)))];
  }
  const when = `predicted ${time(event.end - event.start)}, from ${time(event.start)}${event.critical ? ", on the critical path" : ""}`;
  byId("event").replaceChildren(element("strong", {}, `${event.name}, ${event.track}`), element("span", {}, `: ${when}. `, contents));
}

// A language model's layers are one tab stop, and the arrow keys move within it.
function onLayerKey(key) {
  const links = [...byId("layers").querySelectorAll("a")];
  const at = links.indexOf(key.target);
  const places = { ArrowRight: at + 1, ArrowDown: at + 1, ArrowLeft: at - 1, ArrowUp: at - 1, Home: 0, End: links.length - 1 };
  if (!(key.key in places) || key.altKey || key.ctrlKey || key.metaKey) return;
  key.preventDefault();
  const next = links[places[key.key]] ?? key.target;
  for (const link of links) link.tabIndex = link === next ? 0 : -1;
  next.focus();
}

function choose(op) {
  view.chosen = op;
  byId("details").hidden = false;
  byId("details").replaceChildren(...detailsOf(op));
  const drawn = showOp(op);
  byId("graph-section").scrollIntoView({ block: "nearest" });
  return drawn;
}

function chooseNone() {
  view.chosen = -1;
  byId("details").hidden = true;
  byId("details").replaceChildren();
  return drawGraph();
}

// The first match is shown at once. The first Enter confirms it, and each later one goes to the next.
const search = { found: [], turn: -1 };

function startSearch() {
  const wanted = byId("search").value.trim().toLowerCase();
  const has = (op) => ops.name[op].toLowerCase().includes(wanted) || ops.type[op].toLowerCase() === wanted;
  const isExact = (op) => Number(ops.name[op].toLowerCase() === wanted);
  search.found = view.matches = wanted ? everyOp.filter(has).sort((a, b) => isExact(b) - isExact(a)) : [];
  search.turn = -1;
  const { length } = search.found;
  const found = `${counted(length, "op")} found${length > 1 ? "; Enter steps through them" : ""}`;
  byId("found").textContent = wanted && (length ? found : "No op matches");
  return length ? choose(search.found[0]) : chooseNone();
}

function onSearchKey(key) {
  const { length } = search.found;
  if (key.key !== "Enter" || !length) return;
  search.turn = key.shiftKey ? (Math.max(search.turn, 0) + length - 1) % length : (search.turn + 1) % length;
  byId("found").textContent = `${search.turn + 1} of ${length}`;
  view.matches = search.found;
  choose(search.found[search.turn]);
}

function onGraphKey(key) {
  const [turn, stage] = [planOrder.indexOf(view.chosen), ops.stage[view.chosen] ?? -1];
  const targets = {
    ArrowRight: planOrder[turn + 1],
    ArrowDown: planOrder[turn + 1],
    ArrowLeft: planOrder[turn - 1],
    ArrowUp: planOrder[turn - 1],
    PageDown: data.stages[stage + 1]?.ops[0],
    PageUp: data.stages[stage - 1]?.ops[0],
    Home: planOrder[0],
    End: planOrder.at(-1),
  };
  if (key.key === "Escape") chooseNone();
  if (!(key.key in targets) || key.altKey || key.ctrlKey || key.metaKey) return;
  key.preventDefault();
  choose(targets[key.key] ?? planOrder[Math.max(turn, 0)]);
}
