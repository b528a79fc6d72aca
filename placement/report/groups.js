"use strict";
// Names for a group of ops, from what it holds.

const MOST = 0.8; // of a group's ops; a scope that holds this many names the group

// The scopes that an op lies in: "/encoder/layer.2/attention/MatMul" gives encoder, layer.2 and attention.
const scopesOf = ops.name.map((name) => {
  const parts = name.includes("/") ? name.split("/") : name.split(/\.(?!\d)/);
  return parts.filter(Boolean).slice(0, -1);
});

const scopeSizes = new Map();
for (const scopes of scopesOf) {
  scopes.forEach((_, at) => {
    const path = scopes.slice(0, at + 1).join("/");
    scopeSizes.set(path, (scopeSizes.get(path) ?? 0) + 1);
  });
}

// Whether scopes lie side by side, as two towers or a batch's shards do, rather than one after another.
function areParallel(scopes) {
  const columnsOf = (members) => new Set(members.map((op) => ops.column[op])).size;
  return total(scopes.map(columnsOf)) > 1.5 * columnsOf(scopes.flat());
}

const ends = (items) => [...new Set([items[0], items.at(-1)])];

// One name, or the first and last of a run. An op with weights that lies in no scope, such as an embedding, is
// named where it begins or ends the run.
function contentsOf(members) {
  const inOrder = members.toSorted((a, b) => ops.column[a] - ops.column[b]);
  const own = (op) => (!scopesOf[op].length && ops.weights[op] ? [ops.name[op]] : []);
  return ends([...own(inOrder[0]), ...scopesFilledBy(inOrder), ...own(inOrder.at(-1))]);
}

// The scopes that the ops fill, or else the ops themselves. A "*" stands for scopes that lie side by side.
function scopesFilledBy(members) {
  const path = [];
  let inside = members;
  // A numbered block that is mostly here says more than the list of its parts.
  const isBlock = () => /\d$/.test(path.at(-1) ?? "") && 2 * inside.length >= (scopeSizes.get(path.join("/")) ?? 0);
  while (members.length > 1) {
    const children = Map.groupBy(inside, (op) => scopesOf[op][path.length]);
    children.delete(undefined);
    const scopes = [...children.values()];
    const main = [...children.keys()].find((scope) => children.get(scope).length >= MOST * inside.length);
    if (main !== undefined) {
      path.push(main);
      inside = children.get(main);
    } else if (isBlock() || scopes.flat().length < inside.length / 2) {
      break;
    } else if (areParallel(scopes) && inside.some((op) => scopesOf[op].length > path.length + 1)) {
      path.push("*");
    } else {
      const [first, ...last] = ends([...children.keys()]);
      return [[...path, first].join("/"), ...last];
    }
  }
  return path.some((scope) => scope !== "*") ? [path.join("/")] : ends(members).map((op) => ops.name[op]);
}

// The op types that take the most time, as many as fit.
function mainTypes(members, letters) {
  const byType = [...Map.groupBy(members, (op) => ops.type[op])];
  const seconds = new Map(byType.map(([type, held]) => [type, total(held.map((op) => ops.seconds[op]))]));
  const [first, ...others] = [...seconds.keys()].sort((a, b) => seconds.get(b) - seconds.get(a));
  let text = head(first, letters);
  for (const type of others) {
    if (text.length + type.length + 2 > letters) break;
    text += `, ${type}`;
  }
  return text;
}
