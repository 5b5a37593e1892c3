// The one record of the chat. The screen and the requests are both made from it, so they cannot differ.

const STORAGE_NAME = "lmexp-chat";

export const state = {
  draft: "",
  settings: {}, // These are the fields that the user has changed. The others follow the server.
  turns: [], // Each has a question and one answer for each model.
  ...load(),
};

// Each tab has its own session storage, so two tabs cannot overwrite each other's chat.
function load() {
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_NAME));
  } catch {
    return null;
  }
}

// Returns false if the browser's storage is full or switched off.
export function save() {
  try {
    sessionStorage.setItem(STORAGE_NAME, JSON.stringify(state));
    return true;
  } catch {
    return false;
  }
}

export function settingOf(name, models) {
  return String(state.settings[name] ?? models[0]?.defaults[name] ?? "");
}

export function newAnswer(model) {
  return { model: model.id, text: "", reasoning: "", tokens: 0, speed: 0, ending: "", error: "" };
}

// A model has its own answers. Where it gave none because another model was served, it gets the first one.
export function historyFor(model) {
  const history = [];
  for (const turn of state.turns.slice(0, -1)) {
    const own = turn.answers.find((answer) => answer.model === model.id);
    const answer = own ?? turn.answers[0];
    history.push({ question: turn.question, answer: answer.text });
  }
  return history;
}

// The turn holds on to its earlier answers until it is clear that the new ones are there.
export function openTurn(turn) {
  turn.earlier = turn.answers;
  turn.answers = [];
  turn.isOpen = true;
}

export function closeTurn(turn, problem = "") {
  for (const answer of turn.answers) answer.ending ||= "broken";
  if (turn.earlier.length) {
    turn.answers = answersAfterRetry(turn, problem);
  } else if (!turn.answers.some(hasArrived)) {
    takeBack(turn);
  }
  turn.earlier = [];
  turn.isOpen = false;
}

function hasArrived(answer) {
  return Boolean(answer.text || answer.reasoning) || answer.ending === "stop";
}

function canReplace(answer) {
  return hasArrived(answer) && answer.ending !== "broken";
}

function answersAfterRetry(turn, problem) {
  if (!turn.answers.some(canReplace)) return turn.earlier.map((earlier) => kept(earlier, problem));
  return turn.answers.map((answer) => {
    const earlier = turn.earlier.find((each) => each.model === answer.model);
    if (canReplace(answer) || !earlier) return answer;
    return kept(earlier, answer.error);
  });
}

function kept(earlier, problem) {
  if (!problem) return earlier;
  return { ...earlier, error: `Retry failed, so this is the earlier answer. ${problem}` };
}

// A question that no model answered returns to the box, in front of anything that was typed since.
function takeBack(turn) {
  state.turns = state.turns.filter((each) => each !== turn);
  state.draft = state.draft ? `${turn.question}\n\n${state.draft}` : turn.question;
}
