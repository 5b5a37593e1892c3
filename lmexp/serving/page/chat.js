// What the user does, and what the server sends, changes the state. Then it is saved and shown.

import { chunksFrom, describe, listModels, useKey } from "./api.js";
import { closeTurn, historyFor, newAnswer, openTurn, save, settingOf, state } from "./state.js";
import { $, render, scrollToEnd } from "./view.js";

let models = [];
let problem = "";
let running = null; // This is the AbortController of the answers that are coming in.
let frame = 0;

function update() {
  const isSaved = save();
  render({ models, problem, running, isSaved });
}

// Tokens can come much faster than the screen is drawn.
function updateSoon() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(update);
}

// Returns whether the server has named its models.
async function connect(signal) {
  try {
    models = await listModels(signal);
    $("unlock").hidden = true;
    return true;
  } catch (error) {
    if (!signal?.aborted) problem = describe(error);
    if (error.code === "invalid_api_key") {
      $("unlock").hidden = false;
      $("unlock").elements.key.focus();
    }
    return false;
  }
}

function samplingOf() {
  const sampling = {};
  for (const field of $("settings").elements) {
    const value = settingOf(field.name, models);
    if (field.type === "number" && value !== "") sampling[field.name] = Number(value);
  }
  return sampling;
}

// The server would not object to these: it never sees an unreadable number, and lowers too many tokens silently.
function checkSettings() {
  for (const field of $("settings").elements) {
    if (field.validity.badInput || field.validity.rangeOverflow) {
      showSettings(true);
      field.reportValidity();
      return false;
    }
  }
  return true;
}

function showSettings(isShown) {
  $("settings").hidden = !isShown;
  $("toggle").ariaExpanded = String(isShown);
}

async function receive(model, question, answer, signal) {
  const system = settingOf("system", models) || model.defaults.system;
  const conversation = { system, history: historyFor(model), question };
  const sampling = samplingOf();
  const mostTokens = Math.min(sampling.max_tokens ?? Infinity, model.defaults.max_tokens);
  let firstAt, ending;
  try {
    for await (const chunk of chunksFrom(model, conversation, sampling, signal)) {
      const [choice] = chunk.choices;
      answer.model = chunk.model;
      answer.text += choice?.delta?.content ?? choice?.text ?? "";
      answer.reasoning += choice?.delta?.reasoning_content ?? "";
      answer.tokens = chunk.usage?.completion_tokens ?? answer.tokens + 1;
      ending = choice?.finish_reason ?? ending;
      // The first token waits for the prompt, so the speed is that of the others.
      firstAt ??= performance.now();
      const seconds = (performance.now() - firstAt) / 1000;
      if (seconds > 0) answer.speed = (answer.tokens - 1) / seconds;
      updateSoon();
    }
    // The server says "length" for the end of the context too.
    const isFull = ending === "length" && answer.tokens < mostTokens;
    answer.ending = isFull ? "context" : ending;
  } catch (error) {
    answer.ending = signal.aborted ? "stopped" : "broken";
    if (!signal.aborted) answer.error = describe(error);
  }
  updateSoon();
}

async function answerTurn(turn) {
  running = new AbortController();
  const signal = running.signal;
  problem = "";
  openTurn(turn);
  update();
  scrollToEnd();
  $("message").focus();

  // The server may have been restarted with other models since the last question.
  if (await connect(signal)) {
    turn.answers = models.map(newAnswer);
    update();
    const receiving = models.map((model, index) => receive(model, turn.question, turn.answers[index], signal));
    await Promise.all(receiving);
    const errors = new Set(turn.answers.map((answer) => answer.error));
    problem = [...errors].join(" ").trim();
  }
  closeTurn(turn, problem);
  running = null;
  update();
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running || !state.draft.trim() || !checkSettings()) return;
  const turn = { question: state.draft, answers: [] };
  state.turns.push(turn);
  state.draft = "";
  answerTurn(turn);
});

$("message").addEventListener("input", () => {
  state.draft = $("message").value;
  update();
});

$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});

$("stop").addEventListener("click", () => {
  running?.abort();
  $("message").focus();
});

$("retry").addEventListener("click", () => {
  if (checkSettings()) answerTurn(state.turns.at(-1));
});

$("reset").addEventListener("click", () => {
  running?.abort();
  state.turns = [];
  problem = "";
  update();
  $("message").focus();
});

$("toggle").addEventListener("click", () => showSettings($("settings").hidden));

$("settings").addEventListener("input", (event) => {
  state.settings[event.target.name] = event.target.value;
  update();
});

$("settings").addEventListener("submit", (event) => event.preventDefault());

$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey($("unlock").elements.key.value.trim());
  $("unlock").reset();
  $("message").focus();
  problem = "";
  connect().then(update);
});

// A tab in the background draws no frames, so its latest tokens are not saved yet.
window.addEventListener("pagehide", save);

// A turn is still open if the page was reloaded while its answers came in.
const lastTurn = state.turns.at(-1);
if (lastTurn?.isOpen) closeTurn(lastTurn);
// On a slow connection, the user may have typed before this script ran.
state.draft += $("message").value;
update();
connect().then(update);
