// The requests to the server, and the reading of its answers.

const TOO_LONG = ["context_length_exceeded", "request_too_large"];

// The key lives in this variable only, since a browser may write any of its storages to disk.
let key = "";

export function useKey(given) {
  key = given;
}

async function call(path, body, signal) {
  const options = { headers: { "Content-Type": "application/json" }, signal };
  if (key) options.headers.Authorization = `Bearer ${key}`;
  if (body) {
    options.method = "POST";
    options.body = JSON.stringify(body);
  }
  const response = await fetch(`v1/${path}`, options);
  if (response.ok) return response;

  // A proxy in front of the server may refuse with something other than JSON.
  const refusal = await response.json().catch(() => null);
  const error = new Error(refusal?.error?.message ?? `The server answered with status ${response.status}.`);
  error.code = refusal?.error?.code;
  throw error;
}

export function describe(error) {
  if (error instanceof TypeError) return "The server cannot be reached.";
  if (error.code === "invalid_api_key") return key ? "The key is wrong." : "Enter the server's key.";
  return error.message;
}

export async function listModels(signal) {
  const response = await call("models", null, signal);
  const list = await response.json();
  return list.data;
}

// Many templates refuse two questions in a row, so a question without an answer is joined to the next.
function messagesOf({ system, history, question }) {
  const messages = [];
  if (system) messages.push({ role: "system", content: system });
  let questions = [];
  for (const turn of history) {
    questions.push(turn.question);
    if (!turn.answer.trim()) continue;
    messages.push({ role: "user", content: questions.join("\n\n") });
    messages.push({ role: "assistant", content: turn.answer });
    questions = [];
  }
  questions.push(question);
  messages.push({ role: "user", content: questions.join("\n\n") });
  return messages;
}

// A model without a template continues each question, so its answer follows with nothing in between.
function promptOf({ system, history, question }) {
  const earlier = history.map((turn) => turn.question + turn.answer);
  const paragraphs = [system, ...earlier, question];
  return paragraphs.filter(Boolean).join("\n\n");
}

function complete(model, conversation, options, signal) {
  const body = { model: model.id, ...options };
  if (model.chat) return call("chat/completions", { ...body, messages: messagesOf(conversation) }, signal);
  return call("completions", { ...body, prompt: promptOf(conversation) }, signal);
}

// The server has one code for both cases, so the message is tried without the turns before it.
async function explainLength(model, conversation, signal) {
  if (conversation.history.length) {
    try {
      await complete(model, { ...conversation, history: [] }, { max_tokens: 1 }, signal);
      return `This conversation is full for ${model.id}. Press New chat to start another.`;
    } catch (error) {
      if (!TOO_LONG.includes(error.code)) throw error;
    }
  }
  const remedy = conversation.system ? "Shorten it, or the system text in Settings." : "Shorten it.";
  return `This message is too long for ${model.id}. ${remedy}`;
}

export async function* chunksFrom(model, conversation, sampling, signal) {
  const options = { ...sampling, stream: true, stream_options: { include_usage: true } };
  try {
    yield* chunksOf(await complete(model, conversation, options, signal));
  } catch (error) {
    if (!TOO_LONG.includes(error.code)) throw error;
    throw new Error(await explainLength(model, conversation, signal));
  }
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const part = await reader.read();
    if (part.done) throw new Error("The server broke off.");
    const events = (unfinished + part.value).split("\n\n");
    unfinished = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
