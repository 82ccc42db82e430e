// Turns a conversation into a request's messages, leaving out the oldest turns if they do not fit.

import { call } from "./api.js";

const REPLY_TOKENS = 2048; // kept free when no length is set
const TEMPLATE_TOKENS = 1024; // more than a template adds of its own

function messagesOf(system, turns) {
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const { question: { content, images }, reply } of turns) {
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    if (content) parts.push({ type: "text", text: content });
    messages.push({ role: "user", content: images.length ? parts : content });
    if (reply !== turns.at(-1).reply || reply.content) messages.push({ role: "assistant", content: reply.content });
  }
  return messages;
}

/** The request with its messages, and how many of `turns` it leaves out. The last is always sent. */
export async function fit(request, system, turns, context, signal) {
  const without = (skipped) => ({ ...request, messages: messagesOf(system, turns.slice(skipped)) });
  const room = Math.min(request.max_tokens ?? REPLY_TOKENS, context / 4);

  async function fits(skipped, limit) {
    const body = without(skipped), hasImages = turns.some(({ question }) => question.images.length);
    // A token of text is at least a byte, so most conversations need no counting.
    if (!hasImages && new Blob([JSON.stringify(body)]).size + TEMPLATE_TOKENS <= limit) return true;
    try {
      return (await (await call("tokenize", body, signal)).json()).count <= limit;
    } catch (error) {
      // Any other failure is for the request itself to meet, and to report.
      return error.status !== 413 && error.code !== "context_length_exceeded";
    }
  }

  // Cutting where the last request did, or else well beyond need, keeps the prefix cache useful.
  async function cut() {
    let low = 1, high = turns.length - 1;
    if (!high || await fits(0, context - room)) return 0;
    const before = turns.at(-2).reply.figures.skippedTurns;
    if (before > 0 && before <= high && await fits(before, context - room)) return before;
    while (low < high) {
      const middle = (low + high) >> 1;
      if (await fits(middle, context - 2 * room)) high = middle;
      else low = middle + 1;
    }
    return high;
  }

  const skipped = await cut();
  return [without(skipped), skipped];
}
