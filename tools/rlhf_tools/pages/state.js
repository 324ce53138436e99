// The viewer's state, which the address holds. A control only changes the address, and the page is drawn from the
// address. So Back, a reload and a mailed link all show the same.
"use strict";

const firstRun = data.runs.find((run) => run.updates.length) ?? data.runs[0];
const DEFAULTS = { run: firstRun.name, order: "sampled", filter: "all", colour: "advantage", search: "", find: "" };
let state = {};

const chosenRun = () => data.runs.find((run) => run.name === state.run);

/** Change the address. While the reader types, each letter replaces the last entry of the history. */
function go(changes, isTyping = false) {
  location[isTyping ? "replace" : "assign"](`#${new URLSearchParams({ ...state, ...changes })}`);
  draw();
}

function draw() {
  const before = state;
  state = { ...DEFAULTS, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
  for (const select of document.querySelectorAll("select:not(#update)")) {
    const isOffered = [...select.options].some((option) => option.value === state[select.name]);
    if (!isOffered) state[select.name] = DEFAULTS[select.name];
  }
  if (!/^(all|\d+)$/.test(state.update)) state.update = String(chosenRun().updates.at(-1)?.update ?? "all");

  const changed = (...names) => names.some((name) => state[name] !== before[name]);
  if (byId("held-out") && changed("run", "find")) showHeldOut(chosenRun());
  if (byId("rollouts") && changed("run", "update", "order", "filter", "colour", "search")) showRollouts(chosenRun());
  for (const control of document.querySelectorAll("select, input")) {
    if (control.value !== state[control.name]) control.value = state[control.name];
  }
}

function jump(changes) {
  go(changes);
  byId(state.section)?.scrollIntoView();
}

addEventListener("input", ({ target }) => {
  const changes = { [target.name]: target.value, section: target.closest("section").id };
  const run = data.runs.find((run) => run.name === changes.run);
  if (run && Number(state.update) > run.updates.at(-1)?.update) changes.update = "last";
  go(changes, target.matches("input"));
});
document.querySelector("nav").addEventListener("click", (event) => {
  event.preventDefault();
  if (event.target.hash) jump({ section: event.target.hash.slice(1) });
});
addEventListener("hashchange", draw);
draw();
byId(state.section)?.scrollIntoView();
