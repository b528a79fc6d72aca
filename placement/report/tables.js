"use strict";
// The long tables, which sort and filter.

const PAGE_ROWS = 500; // drawn at once, since a browser slows down with many more
const byName = new Intl.Collator("en", { numeric: true }).compare;

// A filter takes the timeline's own labels. "A → B" and "stage 3" each become one word, so that they do not
// also find "B → A" and "stage 31".
const asWords = (text) =>
  text
    .toLowerCase()
    .replace(/\s*(→|->)\s*/g, "→")
    .replace(/\bstage (\d+)\b/g, "stage\0$1\0")
    .replace(/(on the )?critical path/g, "critical")
    .split(/[\s,…]+/)
    .filter(Boolean);

// A column has a title, a `value` to sort by, and perhaps a `cell` to show in its place.
// Numbers sort largest first unless the column is `ascending`. Sorting and filtering take in every row.
function makeTable(id, noun, rows, columns, words, sortedBy) {
  const order = {};
  let limit = PAGE_ROWS;
  const body = element("tbody", {});
  const texts = []; // of each row, made when it is first filtered
  const has = (row, at, word) =>
    (row.critical && word.length > 3 && "critical".startsWith(word)) ||
    (texts[at] ??= asWords(words(row).join(", ")).join(" ")).includes(word);
  const headings = columns.map((column) => {
    const button = element("button", { onclick: () => sort(column) }, column.title);
    return element("th", { scope: "col", className: column.numeric ? "n" : "" }, button);
  });

  function sort(column) {
    order.sign = order.column === column ? -order.sign : column.numeric && !column.ascending ? -1 : 1;
    order.column = column;
    headings.forEach((heading, at) => {
      heading.ariaSort = columns[at] !== column ? null : order.sign > 0 ? "ascending" : "descending";
    });
    fill();
  }

  function cell(row, column) {
    const className = column.numeric ? "n" : column.long ? "name" : "";
    const made = element("td", { className });
    const content = (column.cell ?? column.value)(row);
    if (content !== "") made.append(content);
    if (!column.unlabelled) made.dataset.label = column.title;
    return made;
  }

  function fill() {
    const wanted = asWords(byId(`${id}-filter`).value);
    const kept = rows.filter((row, at) => wanted.every((word) => has(row, at, word)));
    const { value, numeric } = order.column;
    kept.sort((a, b) => order.sign * (numeric ? value(a) - value(b) : byName(value(a), value(b))));
    const shown = kept.slice(0, limit);
    body.replaceChildren(...shown.map((row) => element("tr", {}, columns.map((column) => cell(row, column)))));
    const count = ({ length }) => length.toLocaleString("en");
    const counts = [
      `${wanted.length ? `${count(kept)} of ` : ""}${counted(rows.length, noun)}`,
      columns.includes(CRITICAL) && `${count(kept.filter((row) => row.critical))} critical`,
      shown.length < kept.length && `the first ${count(shown)} shown`,
    ];
    byId(`${id}-count`).textContent = counts.filter(Boolean).join(", ");
    byId(`${id}-more`).hidden = shown.length === kept.length;
  }

  byId(id).append(element("thead", {}, element("tr", {}, headings)), body);
  byId(`${id}-filter`).oninput = fill;
  byId(`${id}-more`).onclick = () => {
    const firstNew = limit;
    limit += PAGE_ROWS;
    fill();
    body.rows[firstNew].querySelector("a").focus();
  };
  sort(columns.find((column) => column.title === sortedBy));
}

const timeColumn = (title, value) => ({ title, numeric: true, value, cell: (row) => time(value(row)) });
const CRITICAL = { title: "Critical path", numeric: true, value: (row) => row.critical, cell: (row) => (row.critical ? "yes" : "") };

// The links are made when the list is first opened, since a stage may hold thousands.
function opList(stage) {
  const summary = element("summary", {}, `${counted(stage.ops.length, "op")}: ${contentsOf(stage.ops).join(" – ")}`);
  const list = element("details", {}, summary);
  const addLinks = () => list.append(element("div", {}, separated(stage.ops.map((op) => opLink(op)))));
  summary.addEventListener("click", addLinks, { once: true });
  return list;
}

function makeStageTable() {
  const columns = [
    { title: "Stage", unlabelled: true, value: (stage) => stage.name, cell: (stage) => opLink(stage.ops[0], stage.name) },
    { title: "Device", value: (stage) => stage.track },
    { ...timeColumn("Start", (stage) => stage.start), ascending: true },
    timeColumn("Time", (stage) => stage.end - stage.start),
    CRITICAL,
    { title: "Ops", long: true, unlabelled: true, value: (stage) => String(stage.ops.length), cell: opList },
  ];
  makeTable("stages", "stage", data.stages, columns, (stage) => [stage.name, stage.track, ...stage.ops.map((op) => ops.name[op])], "Stage");
}

function makeTransferTable() {
  const maker = (row) => tensors.maker[row.tensor];
  const names = [
    { title: "Tensor", long: true, value: (row) => tensors.name[row.tensor] },
    { title: "Made by", long: true, value: (row) => ops.name[maker(row)], cell: (row) => opLink(maker(row)) },
    { title: "From", value: (row) => row.source },
    { title: "To", value: (row) => row.target },
  ];
  const columns = [
    ...names,
    { title: "Size", numeric: true, value: (row) => tensors.bytes[row.tensor] ?? -1, cell: (row) => tensors.size[row.tensor] },
    timeColumn("Copy time", (row) => row.seconds),
    ...(data.crossings.some((row) => row.cut) ? [timeColumn("Lost fusion", (row) => row.cut)] : []),
    CRITICAL,
  ];
  const words = (row) => [tensors.name[row.tensor], ops.name[maker(row)], `${row.source} → ${row.target}`];
  makeTable("crossings", "transfer", data.crossings, columns, words, CRITICAL.title); // the rows come longest first
}

function makeDoubtTable() {
  const rows = everyOp.map((op) => ({ op, device: bands.get(ops.device[op]).name, sure: policy.confidence[op] }));
  const columns = [
    { title: "Op", long: true, unlabelled: true, value: ({ op }) => ops.name[op], cell: ({ op }) => opLink(op) },
    { title: "Device", value: (row) => row.device },
    { title: "Group", numeric: true, ascending: true, value: ({ op }) => policy.groups[op] },
    timeColumn("Time", ({ op }) => ops.seconds[op]),
    { title: "Confidence", numeric: true, ascending: true, value: (row) => row.sure, cell: (row) => percent(row.sure) },
  ];
  makeTable("doubts", "op", rows, columns, ({ op, device }) => [ops.name[op], ops.type[op], device], "Confidence");
}
