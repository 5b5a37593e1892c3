// Makes the screen match the state. What a model or a user wrote enters as text only, so it never becomes markup.

import { settingOf, state } from "./state.js";

const ENDINGS = {
  length: "cut off at the token limit",
  context: "cut off because the conversation is full",
  stopped: "stopped",
  broken: "broken off",
};

export const $ = (id) => document.getElementById(id);

export function render({ models, problem, running, isSaved }) {
  // The log follows the text down, unless the reader has scrolled up.
  const log = $("log");
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;

  const names = models.map((model) => model.id);
  setText($("title"), names.join(" and ") || "lmexp");
  document.body.classList.toggle("two-models", models.length > 1);
  renderSettings(models);
  renderList(log, state.turns, "turn", renderTurn);
  setText($("problem"), problem);
  setText($("status"), statusOf(models, isSaved));
  setValue($("message"), state.draft);
  $("send").disabled = Boolean(running);
  $("stop").disabled = !running;
  $("retry").disabled = Boolean(running) || !state.turns.length;

  if (wasAtEnd) scrollToEnd();
}

export function scrollToEnd() {
  $("log").scrollTop = $("log").scrollHeight;
}

function statusOf(models, isSaved) {
  const notes = [];
  if (!isSaved) notes.push("The browser cannot store this chat, so a reload would lose it.");
  for (const model of models) {
    if (!model.chat) notes.push(`${model.id} has no chat template, so it continues the conversation as plain text.`);
    if (state.turns.some((turn) => isNewTo(turn, model))) {
      notes.push(`${model.id} is new to this chat, and gets the first answer to each earlier question.`);
    }
  }
  return notes.join(" ") || "Enter sends, Shift+Enter starts a new line, and Esc stops.";
}

function isNewTo(turn, model) {
  return !turn.isOpen && !turn.answers.some((answer) => answer.model === model.id);
}

function renderSettings(models) {
  const fields = $("settings").elements;
  for (const field of fields) {
    setValue(field, settingOf(field.name, models));
    // An empty field leaves the value to the server, so it shows the server's values.
    const defaults = new Set(models.map((model) => model.defaults[field.name]));
    if (field.name !== "seed") field.placeholder = [...defaults].join(" / ");
  }
  fields.max_tokens.max = models[0]?.defaults.max_tokens ?? "";
}

// Elements are reused, which keeps the focus, the selection and any opened reasoning while text comes in.
function renderList(parent, items, template, renderItem) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  while (parent.children.length < items.length) parent.append($(template).content.firstElementChild.cloneNode(true));
  items.forEach((item, index) => renderItem(parent.children[index], item));
}

function renderTurn(element, turn) {
  setText(element.querySelector(".question"), turn.question);
  renderList(element.querySelector(".answers"), turn.answers, "answer", renderAnswer);
}

function renderAnswer(card, answer) {
  card.ariaBusy = String(!answer.ending);
  card.classList.toggle("failed", Boolean(answer.error));
  card.querySelector("details").hidden = !answer.reasoning;
  setText(card.querySelector("h2"), answer.model);
  setText(card.querySelector(".reasoning"), answer.reasoning);
  setText(card.querySelector(".text"), answer.text);
  setText(card.querySelector(".note"), answer.error || noteOf(answer));
}

function noteOf(answer) {
  const parts = [];
  if (answer.tokens) parts.push(answer.tokens === 1 ? "1 token" : `${answer.tokens} tokens`);
  if (answer.speed) parts.push(`${answer.speed.toFixed(1)} tokens/s`);
  if (answer.ending in ENDINGS) parts.push(ENDINGS[answer.ending]);
  if (answer.ending && !answer.text.trim()) parts.push("no answer");
  return parts.join(" · ");
}

// Only what is new gets added, so that a selection stays and a screen reader does not start again.
function setText(element, text) {
  const shown = element.textContent;
  if (text === shown) return;
  if (text.startsWith(shown)) element.append(text.slice(shown.length));
  else element.textContent = text;
}

// Writing to a field moves its cursor, even if the value is the same.
function setValue(field, value) {
  if (field.value !== value) field.value = value;
}
