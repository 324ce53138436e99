// The viewer's rollouts: selecting, ordering and searching them, and showing each in its group.
"use strict";

const ROWS_AT_ONCE = 64;
const MEANINGS = {
  advantage: "The advantage says how much better a token did than expected. Above 0 it is made likelier.",
  kl: "A token's KL is by default log π − log π_ref. Above 0, it is likelier under the policy than the reference.",
  value: "The critic's value is the reward that it expected from a token on, before it saw that token.",
};
const WHITENING = " PPO's is estimated here for the whole rollout. By default, training does that for each minibatch.";

function isWanted(row) {
  if (state.filter === "tokens" && !row.tokens) return false;
  if (state.filter === "cut" && row.stopped !== false && !row.reply_cut) return false;
  return !state.search || hasText(row, state.search);
}

/** Return the groups that have a wanted row, with only those rows. Outside GRPO, a group is a single row. */
function selectGroups(updates) {
  const all = updates.flatMap(({ update, groups }) => groups.map((group) => ({ update, ...group })));
  const found = all.map((group) => ({ ...group, rows: group.rows.filter(isWanted) })).filter(({ rows }) => rows.length);
  if (state.order !== "sampled") {
    // A group goes where its leading response belongs. A response with no score comes last either way.
    const rank = (row) => (row.score === null ? Number.MAX_VALUE : state.order === "highest" ? -row.score : row.score);
    for (const group of found) group.rows.sort((a, b) => rank(a) - rank(b));
    found.sort((a, b) => rank(a.rows[0]) - rank(b.rows[0]));
  }
  return found;
}

function showGroup(run, group, limit) {
  const { rows } = group;
  const place = group.number === null ? "" : `, ${run.group_size > 1 ? "group" : "row"} ${group.number + 1}`;
  const notes = [];
  if ("mean" in group) notes.push(`Mean score: ${figure(group.mean)}.`);
  else if (run.group_size > 1) notes.push("The run folder lacks part of this group, so its mean score is unknown.");
  if (group.tied) notes.push("The scores are equal: a zero-variance group favours no response.");
  if (rows.length < run.group_size) notes.push(`Showing ${rows.length} of its ${run.group_size} responses.`);
  const turnsOf = (row) => (row.tokens && state.colour !== "none" ? tokenTurns(row, limit) : textTurns(row));
  const responses = element("div", "", ...rows.map((row) => showResponse(run, row, turnsOf(row))));
  return element("div", "card group", showSide(`update ${group.update}${place}`, rows[0], notes), responses);
}

/** Explain the colours of some rows that have tokens, and return the size of value that gets the deepest colour. */
function showKey(run, rows) {
  const { colour } = state;
  let limit = 0;
  for (const { tokens } of rows) {
    tokens[colour]?.forEach((value, t) => (limit = Math.max(limit, tokens.trained[t] * Math.abs(value))));
  }
  for (const [swatch, value] of [[byId("most"), limit], [byId("least"), -limit]]) {
    swatch.textContent = figure(value);
    swatch.hidden = limit === 0;
    paint(swatch, value, limit);
  }
  let meaning = MEANINGS[colour] + (run.is_ppo && colour === "advantage" ? WHITENING : "");
  if (limit === 0) meaning += " Here every one is 0.";
  if (!rows.some(({ tokens }) => colour in tokens)) meaning = `This run has no ${FIGURE_NAMES[colour]}.`;
  byId("meaning").textContent = `${meaning} Only a few responses of each update have values for their tokens.`;
  byId("key").hidden = colour === "none" || rows.length === 0;
  return limit;
}

/** List a run's updates. The one in the address is listed even if the page lacks it, and can be stepped away from. */
function listUpdates(run) {
  const numbers = [...run.updates.map(({ update }) => String(update)), state.update];
  const values = [...new Set(["all", ...numbers.filter((value) => value !== "all").sort((a, b) => a - b)])];
  byId("update").replaceChildren(...values.map((value) => new Option(value, value)));
  for (const [id, step] of [["earlier", -1], ["later", 1]]) {
    const update = values[values.indexOf(state.update) + step] ?? "all";
    Object.assign(byId(id), { disabled: update === "all", onclick: () => go({ update, section: "rollouts" }) });
  }
}

function showRollouts(run) {
  const updates = run.updates.filter(({ update }) => state.update === "all" || String(update) === state.update);
  const rows = updates.flatMap((update) => update.groups).flatMap((group) => group.rows);
  const groups = selectGroups(updates);
  const limit = showKey(run, rows.filter((row) => row.tokens));
  listUpdates(run);

  const partial = updates.filter(({ count }) => count < run.batch_size).map(({ update, count }) => {
    return `Update ${update} is incomplete: the run folder has ${count} of its ${run.batch_size} responses.`;
  });
  const absent = run.updates.length && !updates.length ? [`This page has no update ${state.update} of this run.`] : [];
  showGaps(byId("rollout-gaps"), [...run.rollout_gaps, ...partial, ...absent]);
  const stored = updates.reduce((sum, update) => sum + update.count, 0);
  const leftOut = stored > rows.length ? ` Another ${stored - rows.length} are not in this page.` : "";
  byId("count").textContent = `${groups.flatMap((group) => group.rows).length} of ${rows.length} responses.${leftOut}`;
  byId("how-chosen").textContent = run.how_chosen;
  byId("ppo-score").hidden = !run.is_ppo;
  showInParts(byId("rows"), groups, (group) => showGroup(run, group, limit), Math.ceil(ROWS_AT_ONCE / run.group_size));
}
