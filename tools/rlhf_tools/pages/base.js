// What both pages' scripts share. A model can write anything, so its text only ever goes into text nodes.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

/** Make an element. A child is another element or a string, and a string stays text. */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  for (const child of children) made.append(child);
  return made;
}

// A browser would hide these, or obey them: line breaks, tabs, spaces, and control characters such as the one that
// reverses the text after it. No pattern may look behind, since Safari before 16.4 would refuse the whole script.
const HIDDEN = /(\n+|\t| +|[\p{C}\p{Z}])/u;
const JOINED = /[\p{L}\p{M}\p{S}][\u200c\u200d][\p{L}\p{S}]/u; // A joiner inside a word or an emoji has work to do.

/** Mark some line breaks. Beyond the second, they share a line, so that they cannot push the text out of sight. */
function lineBreaks(count) {
  const breaks = element("span");
  for (let n = 1; n <= count; n++) {
    breaks.append(element("span", n > 2 && n < count ? "newline folded" : "newline", "\n"));
  }
  return breaks;
}

/** Return nodes that show every character of a text. If it starts a line, so does a space before it. */
function visible(text, startsLine) {
  // Splitting on a pattern with a group puts the matches at the odd places.
  return text.split(HIDDEN).map((part, place, parts) => {
    if (place % 2 === 0 || JOINED.test(parts[place - 1] + part + parts[place + 1])) return part;
    const isIndent = parts[place - 1] === "" && (place === 1 ? startsLine : parts[place - 2][0] === "\n");
    if (part === " " && !isIndent) return part;
    if (part[0] === "\n") return lineBreaks(part.length);
    if (part === "\t") return element("span", "tab", part);
    if (part[0] === " ") return element("span", "space", part);
    return element("span", "invisible", "U+" + part.codePointAt(0).toString(16).toUpperCase().padStart(4, "0"));
  });
}

/** Return a block of text, which runs in the direction of its own script. */
function showText(text) {
  const block = element("div", text ? "text" : "text empty");
  block.dir = "auto";
  const lastSpace = text.endsWith(" ") ? [element("span", "space", " ")] : [];
  for (const node of [...visible(text.replace(/ $/, ""), true), ...lastSpace]) block.append(node);
  block.normalize();
  return block;
}

/** Return a prompt, which is a text or a list of chat messages. */
function showPrompt(prompt) {
  if (typeof prompt === "string") return showText(prompt);
  const messages = prompt.map((message) => {
    const calls = message.tool_calls ? JSON.stringify(message.tool_calls) : "";
    return element("div", "message", element("div", "who", message.role), showText((message.content ?? "") + calls));
  });
  return element("div", "", ...messages);
}
