// The server's models that can chat, and the chooser.

import { call } from "./api.js";
import { $, render, tree } from "./dom.js";

let cards = null;

export async function refreshModels(signal) {
  const { data } = await (await call("v1/models", null, signal)).json();
  cards = data.filter((card) => card.tasks.includes("generate"));
}

/** The named model if the server has it, and otherwise the first that was made for chat alone. */
export function chosenModel(name) {
  return cards?.find((card) => card.id === name) ?? cards?.find((card) => card.tasks.length === 1) ?? cards?.[0];
}

export function drawModels(name) {
  const options = (cards ?? []).map(({ id, parent }) =>
    tree("option", { value: id }, [parent ? `${id} (adapter of ${parent})` : id]));
  render($("model"), options.length ? options : [tree("option", { value: "" }, [cards ? "No model can chat" : "No model yet"])]);
  $("model").disabled = !options.length;
  const id = chosenModel(name)?.id ?? "";
  if ($("model").value !== id) $("model").value = id;
}
