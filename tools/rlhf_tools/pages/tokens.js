// A response's tokens in colour, with their values on hover or focus.
"use strict";

const FIGURE_NAMES = { advantage: "advantage", kl: "KL", value: "critic's value" };

/** Colour a token: blue above 0 and orange below, most deeply at `limit`. Black text stays legible on both. */
function paint(token, value, limit) {
  const depth = 0.75 * Math.min(Math.abs(value) / (limit || 1), 1);
  token.style.backgroundColor = value < 0 ? `rgba(240, 140, 20, ${depth})` : `rgba(60, 150, 230, ${depth})`;
  token.classList.toggle("negative", value < 0);
}

function showToken(row, t, limit) {
  const { tokens } = row;
  const text = tokens.text[t];
  const startsTurn = t === 0 || tokens.by_policy?.[t] !== tokens.by_policy?.[t - 1];
  const startsLine = startsTurn || tokens.text[t - 1].endsWith("\n");
  // The text of a character that takes several tokens is stored with the last of them.
  const token = element("span", text ? "token" : "token blank", ...visible(text, startsLine));
  const notes = [`token ${t + 1}`];
  if (tokens.trained[t]) {
    const names = Object.keys(FIGURE_NAMES).filter((name) => name in tokens);
    notes.push(...names.map((name) => `${FIGURE_NAMES[name]} ${figure(tokens[name][t])}`));
    if (state.colour in tokens) paint(token, tokens[state.colour][t], limit);
  } else {
    token.classList.add("untrained");
    notes.push(tokens.by_policy?.[t] === 0 ? "the environment's, so not trained" : "not trained");
  }
  if (t >= row.length) {
    token.classList.add("after-stop");
    notes.push("after the stop");
  }
  token.dataset.figures = notes.join(" · ");
  token.tabIndex = t === 0 ? 0 : -1; // Tab goes from one response to the next, and the arrows go through its tokens.
  token.setAttribute("aria-describedby", "tip");
  return token;
}

/** Return a row's tokens as turns, each with who wrote it and its block of text. Only an episode has several. */
function tokenTurns(row, limit) {
  const turns = [];
  for (const t of row.tokens.text.keys()) {
    const by = row.tokens.by_policy?.[t] === 0 && t < row.length ? "environment" : "policy";
    if (turns.at(-1)?.by !== by) turns.push({ by, block: element("div", "text tokens") });
    const { block } = turns.at(-1);
    block.dir = "auto";
    block.append(showToken(row, t, limit));
    if (row.stopped && t + 1 === row.length) block.append(element("span", "stop"));
  }
  return turns;
}

/** Show the figures of `token` just under it, or hide them if it is no token. */
function showTip(token) {
  const tip = byId("tip");
  tip.hidden = !token?.dataset?.figures;
  if (tip.hidden) return;
  tip.textContent = token.dataset.figures;
  const place = token.getBoundingClientRect();
  const fitsBelow = place.bottom + tip.offsetHeight + 8 < innerHeight;
  tip.style.top = `${fitsBelow ? place.bottom + 6 : place.top - tip.offsetHeight - 6}px`;
  tip.style.left = `${Math.max(4, Math.min(place.left, document.body.clientWidth - tip.offsetWidth - 4))}px`;
}

addEventListener("mouseover", (event) => showTip(event.target.closest?.(".token")));
addEventListener("focusin", (event) => showTip(event.target));
addEventListener("focusout", () => showTip(null));
addEventListener("scroll", () => showTip(document.activeElement));

addEventListener("keydown", (event) => {
  if (event.key === "Escape") showTip(null);
  if (!event.target.matches(".token") || event.altKey || event.metaKey) return;
  const tokens = [...event.target.closest(".response").querySelectorAll(".token")];
  const here = tokens.indexOf(event.target);
  const forwards = getComputedStyle(event.target).direction === "rtl" ? -1 : 1;
  const places = { ArrowRight: here + forwards, ArrowLeft: here - forwards, Home: 0, End: tokens.length - 1 };
  if (event.key in places) {
    event.preventDefault();
    tokens[places[event.key]]?.focus();
  }
});
