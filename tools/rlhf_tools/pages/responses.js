// A response with its score, and the held-out responses of each evaluation side by side.
"use strict";

/** Say whether a row's prompt or response has some text, in any case of letters. */
function hasText(row, wanted) {
  const prompt = typeof row.prompt === "string" ? [row.prompt] : row.prompt.map((message) => message.content);
  const response = (row.conversation?.map((turn) => turn.text).join("") ?? row.response) + (row.after_stop ?? "");
  return [...prompt, response, row.tokens?.text.join("")].join("\n").toLowerCase().includes(wanted.toLowerCase());
}

/** Return a row's text as turns, each with who wrote it. The last has the stop, and what was sampled after it. */
function textTurns(row) {
  const turns = (row.conversation ?? [{ text: row.response }]).map(({ by, text }) => ({ by, block: showText(text) }));
  const last = turns.at(-1)?.block;
  if (row.stopped) last.append(element("span", "stop"));
  const kind = row.trained_to > row.length ? "after-stop" : "after-stop untrained";
  if (row.after_stop) last.append(element("span", kind, ...visible(row.after_stop, true)));
  return turns;
}

function showResponse(run, row, turns = textTurns(row)) {
  const blocks = turns.map(({ by, block }) =>
    row.conversation ? element("div", `turn ${by}`, element("div", "who", by), block) : block,
  );
  const verdict = element("div", "verdict");
  const add = (className, text) => verdict.append(element("div", className, text));
  const advantage = "advantage" in row ? `, advantage ${figure(row.advantage)}` : "";
  if ("score" in row) add("score", `score ${figure(row.score)}${advantage}`);
  row.rewards?.forEach((raw, place) => {
    const [name, weight] = run.reward_weights[place] ?? ["reward", 1];
    const part = weight === 1 || raw === null ? figure(raw) : `${figure(raw)} × ${weight} = ${figure(raw * weight)}`;
    add("part", `${row.rewards.length > 1 ? name : "reward"}: ${part}`);
  });
  for (const [name, value] of Object.entries(row.extra ?? {})) add("", `${name}: ${JSON.stringify(value)}`);
  if ("after_stop" in row) add("tail", `after the stop: ${row.trained_to > row.length ? "trained" : "not trained"}`);
  if (row.trained_to === 0) add("badge", "no token was trained");
  if (row.reply_cut) add("badge", "a reply was truncated");
  if (row.stopped === false) add("badge", "truncated: it never stopped");
  return element("div", "response", element("div", "", ...blocks), verdict);
}

/** Return what stands beside the responses to a prompt: a title, the prompt, its solution and any other notes. */
function showSide(title, row, notes = []) {
  const solution = "solution" in row ? [`Solution: ${JSON.stringify(row.solution)}.`] : [];
  const note = element("p", "note", [...solution, ...notes].join(" "));
  return element("div", "", element("div", "who", title), element("div", "prompt", showPrompt(row.prompt)), note);
}

/** Fill a box with a long list's first `count` items, and a button that shows twice as many. */
function showInParts(box, items, show, count) {
  const more = element("button", "more", "Show more");
  box.replaceChildren(...items.slice(0, count).map(show), items.length > count ? more : "");
  more.addEventListener("click", () => {
    more.before(...items.slice(count, 2 * count).map(show));
    count *= 2;
    more.hidden = count >= items.length;
  });
}

const showGaps = (box, gaps) => box.replaceChildren(...gaps.map((gap) => element("p", "gap", gap)));

/** Each of a run's `cases` has a row from each evaluation, all for one prompt. A row that is missing is null. */
function showHeldOut(run) {
  const { titles, cases, gaps } = run.held_out;
  const isFound = (row) => row !== null && hasText(row, state.find);
  const count = (place) => `${cases.filter((rows) => isFound(rows[place])).length} of ${cases.length}`;
  byId("found").textContent = titles.map((title, place) => `Found ${title}: ${count(place)}.`).join(" ");
  showGaps(byId("held-out-gaps"), gaps);
  const showCase = (rows) => {
    const columns = rows.map((row, place) => {
      const response = row ? showResponse(run, row) : element("div", "note", "The run folder lacks this response.");
      return element("div", "", element("div", "who", titles[place]), response);
    });
    return element("div", "card pair", showSide("prompt", rows.find(Boolean)), ...columns);
  };
  showInParts(byId("cases"), cases.filter((rows) => rows.some(isFound)), showCase, 6);
}
