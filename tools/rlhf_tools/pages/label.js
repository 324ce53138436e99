// Choosing between pairs of responses. Each labeller has `choices`: "left", "right" or "tie" for each screen so far.
"use strict";

const UNNAMED = `plain-rlhf label ${data.id}`; // Pages that asked for no name kept their choices under this key.
const TIE = -1;
const DOUBLE_CLICK = 500; // milliseconds
const unkept = new Map(); // what the browser refused to store, because it forbids that or is full
let labeller = "";

function read(key) {
  // Storage is left alone until a name is given. If a page asks for it while loading, Chromium may fail to connect
  // the two, with no error. The page would then see no earlier labels, and its new ones would not be kept.
  if (labeller === "") return [];
  try {
    return unkept.get(key) ?? JSON.parse(localStorage.getItem(key)) ?? [];
  } catch {
    return [];
  }
}

function write(key, list) {
  try {
    localStorage.setItem(key, JSON.stringify(list));
    unkept.delete(key);
  } catch {
    unkept.set(key, list);
  }
  show();
}

const keyOf = (what) => `${UNNAMED} ${what} of ${labeller.toLowerCase()}`;
const choices = () => read(keyOf("choices"));

function change(newChoices) {
  write(keyOf("choices"), newChoices.slice(0, data.screens.length));
  byId("bar").scrollIntoView({ block: "nearest" });
}

// ---- What the choices add up to ----

/** Return each pair that has been judged, with its winner each time that it came: response 0, response 1 or TIE. */
function judged() {
  const pairs = data.pairs.map((pair) => ({ ...pair, winners: [] }));
  choices().forEach((side, place) => {
    const { pair, left } = data.screens[place];
    pairs[pair].winners.push({ left, right: 1 - left, tie: TIE }[side]);
  });
  return pairs.filter((pair) => pair.winners.length);
}

const isSteady = ({ winners }) => winners.every((winner) => winner === winners[0]);
const hasWinner = (pair) => isSteady(pair) && pair.winners[0] !== TIE;

/** A browser never saves over a file. So other choices get another name, or the command would name an older file. */
function fileName() {
  const asMany = read(keyOf("saves")).filter((saved) => saved.length === choices().length);
  const version = [...new Set([...asMany, choices()].map(String))].indexOf(String(choices())) + 1;
  const name = `${data.stem}-${labeller}-${choices().length}${version > 1 ? `-v${version}` : ""}`;
  return name.replace(/[^\p{L}\p{M}\p{N}_-]+/gu, "_") + ".jsonl";
}

function save() {
  const lines = judged().map((pair) => {
    const { prompt, responses, winners: [won] } = pair;
    const two = responses.map((text) => (typeof prompt === "string" ? text : [{ role: "assistant", content: text }]));
    const label = hasWinner(pair) ? { chosen: two[won], rejected: two[1 - won] } : { tie: two };
    return JSON.stringify({ prompt, ...label, labeller }) + "\n";
  });
  const link = element("a");
  link.href = URL.createObjectURL(new Blob(lines, { type: "application/octet-stream" }));
  link.download = fileName();
  link.click();
  write(keyOf("saves"), [...read(keyOf("saves")), choices()]);
}

// ---- Showing ----

const rate = (count, total) => `${count} of ${total}` + (total ? ` (${Math.round((100 * count) / total)}%)` : "");

function showResults() {
  const repeated = judged().filter(({ winners }) => winners.length > 1);
  byId("agreement").textContent = rate(repeated.filter(isSteady).length, repeated.length);
  const decided = judged().filter(hasWinner);
  const length = (text) => [...text].length;
  const gaps = decided.map(({ responses, winners: [won] }) => length(responses[won]) - length(responses[1 - won]));
  byId("longer").textContent = rate(gaps.filter((gap) => gap > 0).length, gaps.filter((gap) => gap !== 0).length);
  const updates = Math.max(8, Math.ceil(decided.length / 8)); // one pass in batches of 8, if that is enough
  byId("command").textContent = `${data.command} --dataset ${fileName()} --num_updates ${updates}`;
}

function showPair({ pair, left }) {
  const { prompt, responses, stopped } = data.pairs[pair];
  byId("prompt").replaceChildren(showPrompt(prompt));
  for (const [id, which] of [["left-response", left], ["right-response", 1 - left]]) {
    const note = stopped[which] ? "" : element("p", "note", "(truncated at the length limit)");
    byId(id).replaceChildren(showText(responses[which]), note);
  }
}

function show() {
  const done = choices().length;
  const finished = done === data.screens.length;
  if (finished) showResults();
  else showPair(data.screens[done]);
  byId("welcome").hidden = labeller !== "";
  byId("labelling").hidden = labeller === "";
  byId("question").hidden = byId("choices").hidden = finished;
  byId("results").hidden = !finished;
  byId("not-kept").hidden = unkept.size === 0;
  byId("unnamed").hidden = done > 0 || read(UNNAMED).length === 0;

  byId("labeller").textContent = labeller;
  Object.assign(byId("bar"), { max: data.screens.length, value: done });
  byId("count").textContent = `${done} of ${data.screens.length} done`;
  byId("save").classList.toggle("primary", finished);
  byId("save").disabled = byId("undo").disabled = byId("afresh").disabled = done === 0;
}

// ---- Buttons and keys. One gesture is one action at most, so that no pair is judged or undone unread. ----

function become(name) {
  labeller = name.normalize().trim();
  byId("name").value = "";
  // The page may be open in another tab too. To listen for that opens the storage, so it also waits: see `read`.
  addEventListener("storage", show);
  show();
}

const ACTIONS = {
  left: () => change([...choices(), "left"]),
  tie: () => change([...choices(), "tie"]),
  right: () => change([...choices(), "right"]),
  undo: () => change(choices().slice(0, -1)),
  save,
  claim: () => change(read(UNNAMED)),
  afresh: () => confirm(`Erase the labels of ${labeller} from this browser?`) && change([]),
  start: () => become(byId("name").value),
  leave: () => become(""),
};

let lastClick = -Infinity;
addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (!button) return;
  event.preventDefault();
  if (event.detail > 0) { // A mouse or a finger made this click, and not a key.
    button.blur(); // Otherwise the space bar would press the button again, where it was meant to scroll.
    if (performance.now() - lastClick < DOUBLE_CLICK) return;
    lastClick = performance.now();
  }
  ACTIONS[button.id]();
});

// The up and down arrows are left to scroll a long response, and Shift with an arrow to select text.
const KEYS = { arrowleft: "left", arrowright: "right", t: "tie", u: "undo", backspace: "undo", s: "save" };
addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.repeat) event.preventDefault();
  const button = labeller && KEYS[event.key.toLowerCase()];
  if (!button || event.ctrlKey || event.altKey || event.metaKey || (event.shiftKey && event.key.length > 1)) return;
  event.preventDefault();
  if (!event.repeat) byId(button).click();
});

show();
byId("name").focus();
