// What a model or a user wrote enters the page as text nodes only, so it never becomes markup.

const $ = (id) => document.getElementById(id);
const settings = $("settings").elements;
const ENDINGS = { length: "cut off at the token limit", stopped: "stopped" };

let key = "";
let models = [];
let turns = []; // each has its question, its element, and every model's answer
let running = null; // the AbortController of the answers that are coming in

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(`v1/${path}`, { headers, ...options });
  if (response.status === 401) {
    $("unlock").hidden = false;
    $("unlock").elements.key.focus();
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function connect() {
  try {
    models = (await (await call("models")).json()).data;
  } catch (error) {
    $("status").textContent = key || $("unlock").hidden ? error.message : "";
    return;
  }
  $("unlock").hidden = true;
  $("title").textContent = models.map((model) => model.id).join(" and ");
  document.body.classList.toggle("two-models", models.length > 1);
  for (const [name, value] of Object.entries(models[0].defaults)) settings[name].value = value ?? "";
  const plain = models.filter((model) => !model.chat).map((model) => `${model.id} has no chat template, so it continues your text.`);
  $("status").textContent = plain.join(" ") || "Enter sends, Shift+Enter starts a new line, and Esc stops.";
  $("message").focus();
  showState();
}

function showState() {
  $("stop").hidden = !running;
  $("send").hidden = Boolean(running);
  $("send").disabled = !models.length;
  $("retry").disabled = Boolean(running) || !turns.length;
}

// Each model has its own conversation: the same questions, with its own answers.
function requestFor(model) {
  const body = { model: model.id, stream: true, stream_options: { include_usage: true } };
  for (const field of settings) {
    if (field.type === "number" && field.value !== "") body[field.name] = field.valueAsNumber;
  }
  const question = turns.at(-1).question;
  if (!model.chat) return ["completions", { ...body, prompt: question }];

  const messages = settings.system.value ? [{ role: "system", content: settings.system.value }] : [];
  for (const turn of turns.slice(0, -1)) {
    const answer = turn.answers.get(model);
    if (answer) messages.push({ role: "user", content: turn.question }, { role: "assistant", content: answer });
  }
  return ["chat/completions", { ...body, messages: [...messages, { role: "user", content: question }] }];
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unfinished + part.value).split("\n\n");
    unfinished = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The server broke off.");
}

// Follows the text down, unless the reader has scrolled up.
function keepInView(change) {
  const log = $("log");
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}

async function answer(model, turn, card, signal) {
  const [text, note] = card.querySelectorAll("p");
  const [path, body] = requestFor(model);
  let firstAt, tokens = 0, ending;
  const describe = () => {
    // The first token waits for the prompt, so the speed is that of the others.
    const speed = tokens > 1 && `${(((tokens - 1) * 1000) / (performance.now() - firstAt)).toFixed(1)} tokens/s`;
    const parts = [`${tokens} token${tokens === 1 ? "" : "s"}`, speed, ENDINGS[ending]];
    note.textContent = parts.filter(Boolean).join(" · ");
  };
  try {
    for await (const chunk of chunksOf(await call(path, { method: "POST", body: JSON.stringify(body), signal }))) {
      const [choice] = chunk.choices;
      firstAt ??= performance.now();
      tokens = chunk.usage?.completion_tokens ?? tokens + 1;
      ending = choice?.finish_reason ?? ending;
      keepInView(() => {
        text.append(choice?.delta?.content ?? choice?.text ?? "");
        describe();
      });
    }
  } catch (error) {
    ending = "stopped";
    describe();
    if (!signal.aborted) {
      card.classList.add("failed");
      note.textContent = error instanceof TypeError ? "The server cannot be reached." : error.message;
    }
  }
  turn.answers.set(model, text.textContent);
  card.ariaBusy = "false";
}

async function answerLastTurn() {
  const turn = turns.at(-1);
  const cards = models.map((model) => {
    const card = $("answer").content.firstElementChild.cloneNode(true);
    card.querySelector("h2").textContent = model.id;
    return card;
  });
  turn.element.replaceChildren(...cards);
  $("log").scrollTop = $("log").scrollHeight;
  running = new AbortController();
  showState();
  await Promise.all(models.map((model, index) => answer(model, turn, cards[index], running.signal)));
  running = null;
  showState();
}

function newElement(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text, dir: "auto" });
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const question = $("message").value;
  if (running || !models.length || !question.trim()) return;
  const turn = { question, element: newElement("div", "answers"), answers: new Map() };
  turns.push(turn);
  $("log").append(newElement("p", "question", question), turn.element);
  $("message").value = "";
  $("message").focus();
  answerLastTurn();
});

$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
});

$("stop").addEventListener("click", () => {
  running?.abort();
  $("message").focus();
});

$("retry").addEventListener("click", () => {
  $("message").focus();
  answerLastTurn();
});

$("reset").addEventListener("click", () => {
  running?.abort();
  turns = [];
  $("log").replaceChildren();
  $("message").focus();
  showState();
});

$("toggle").addEventListener("click", () => {
  $("settings").hidden = !$("settings").hidden;
  $("toggle").ariaExpanded = String(!$("settings").hidden);
});

$("settings").addEventListener("submit", (event) => event.preventDefault());

$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("unlock").elements.key.value.trim();
  connect();
});

connect();
