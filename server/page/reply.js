// Asks for one reply, and writes it into the conversation as it comes.

import { ApiError, call, eventsOf } from "./api.js";
import { isAnswered, turnsOf } from "./chat.js";
import { fit } from "./context.js";
import { chosenModel, refreshModels } from "./models.js";

const BURST_MS = 50;

/** Fills the reply at the conversation's leaf. It never throws: the reply says how it ended. */
export async function generate(chat, signal, onProgress) {
  const reply = chat.messages[chat.leaf];
  const turns = turnsOf(chat).filter((turn) => turn.reply === reply || isAnswered(turn.reply));
  const { model, system, ...sampling } = chat.settings;
  try {
    await refreshModels(signal); // the server may have restarted with others
    const card = chosenModel(model);
    if (!card) throw new ApiError("None of this server's models can chat.");
    const request = { ...sampling, model: card.id, ...(reply.content && { continue_final_message: true }) };
    const [body, skippedTurns] = await fit(request, system, turns, card.max_model_len, signal);
    Object.assign(reply, { model: card.id, figures: { skippedTurns, contextTokens: card.max_model_len } });
    // With usage in every event, a reply that is stopped has its figures too.
    const streaming = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
    const measure = meter(reply.figures);
    let end = "stop";
    for await (const { choices, usage } of eventsOf(await call("v1/chat/completions", { ...body, ...streaming }, signal))) {
      for (const { delta, finish_reason } of choices) {
        reply.reasoning += delta.reasoning ?? "";
        reply.content += delta.content ?? "";
        if (finish_reason === "length") end = "length";
      }
      if (usage?.completion_tokens) measure(usage);
      onProgress();
    }
    reply.end = end;
  } catch (error) {
    Object.assign(reply, signal.aborted ? { end: "stopped" } : { end: "error", error: explain(error) });
  }
}

function explain({ code, message }) {
  if (code === "context_length_exceeded") return `${message} Shorten this message or the system prompt.`;
  if (message.includes("only text parts")) return "This model reads no images. Edit the message to remove them, or choose another model.";
  return message;
}

/** The speed is timed from the first token, so that the queue and the prompt do not count. */
function meter(figures) {
  const start = performance.now();
  let first;
  return ({ prompt_tokens, completion_tokens: tokens, prompt_tokens_details }) => {
    if (tokens === figures.completionTokens) return;
    const now = performance.now();
    first ??= { at: now, tokens };
    Object.assign(figures, {
      promptTokens: prompt_tokens,
      cachedTokens: prompt_tokens_details?.cached_tokens ?? 0,
      completionTokens: tokens,
      firstTokenSeconds: (first.at - start) / 1000,
    });
    // Tokens that arrive together, as through a proxy that buffers, are timed from the request.
    const from = now - first.at < BURST_MS ? { at: start, tokens: 0 } : first;
    if (now > from.at) figures.tokensPerSecond = 1000 * (tokens - from.tokens) / (now - from.at);
  };
}
