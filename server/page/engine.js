// The live view of the engine, from /metrics. Names are matched by their ends, since the prefix
// is a setting.

import { $, render, tree } from "./dom.js";
import { dismiss, notify } from "./notices.js";

const POINTS = 120, LABEL = /model_name="(?:[^"\\]|\\.)*"/g;
const MAX_CONNECTIONS = 6; // a browser's, to one server over HTTP/1.1
const OFFLINE = "The server does not answer. Trying again…";
const CROWDED = "Replies hold all six of the browser's connections. The figures and further messages wait for one to end.";
let history = [], shownLabel, shownCause = null;

function chart(id, field, least) {
  const top = Math.max(least, ...history.map((point) => point[field])), first = POINTS - history.length;
  const line = history.map((point, index) => `${first + index},${100 - 100 * point[field] / top}`);
  $(id).setAttribute("points", `${first},100 ${line.join(" ")} ${POINTS - 1},100`);
}

function show(all, label) {
  if (label !== shownLabel) [history, shownLabel] = [[], label];
  const text = all.split("\n").filter((line) => line.includes(label)).join("\n");
  const value = (name) => Number(text.match(new RegExp(`^[^#\\s]*${name}\\{.*\\} (\\S+)$`, "m"))?.[1] ?? 0);
  const total = Number(text.match(/num_gpu_blocks="(\d+)"/)?.[1] ?? 0), prefill = value("num_requests_prefilling");
  const now = { at: performance.now(), tokens: value("generation_tokens_total") };
  const before = history.at(-4) ?? history[0];
  now.held = Math.round(value("kv_cache_usage_perc") * total);
  now.rate = before ? Math.max(0, 1000 * (now.tokens - before.tokens) / (now.at - before.at)) : 0;
  if (history.push(now) > POINTS) history.shift();
  const figures = {
    waiting: value("num_requests_waiting"), prefill, decode: value("num_requests_running") - prefill,
    held: now.held, cached: value("kv_cache_cached_perc") * total, total, rate: now.rate,
  };
  for (const [id, figure] of Object.entries(figures)) $(id).textContent = Math.round(figure).toLocaleString();
  $("pool").value = total && now.held / total;
  chart("held-chart", "held", 8);
  chart("rate-chart", "rate", 10);
  render($("causes"), [...text.matchAll(/requests_ended_total\{cause="(\w+)".*\} (\S+)/g)].flatMap(([, cause, count]) =>
    [tree("dt", {}, [cause]), tree("dd", { id: `ended-${cause}` }, [Number(count).toLocaleString()])]));
}

/** `cause` says why there are no figures, or is null if there are. */
function showOffline(cause) {
  if (cause === shownCause) return;
  const isOffline = (shownCause = cause) !== null;
  $("figures").classList.toggle("stale", isOffline);
  $("model").classList.toggle("stale", isOffline);
  if (!isOffline) return dismiss("offline");
  notify("offline", cause, { lasting: true });
  for (const id of ["waiting", "prefill", "decode", "held", "rate"]) $(id).textContent = "-";
  history = [];
}

/**
 * Shows the model that `nameOf()` gives. Calls `onModels()` when the server's may have changed.
 * `replies()` counts those that this tab is waiting for.
 */
export async function watchEngine(nameOf, onModels, replies) {
  let known = null;
  for (; ;) {
    if (!document.hidden) {
      const text = await fetch("metrics", { signal: AbortSignal.timeout(5000) })
        .then((response) => response.status < 500 ? response.text() : null).catch(() => null);
      // A proxy may keep /metrics to itself. That leaves no figures, but the server is there.
      const labels = [...new Set(text?.match(LABEL))], wanted = `model_name=${JSON.stringify(nameOf())}`;
      showOffline(text !== null ? null : replies() >= MAX_CONNECTIONS ? CROWDED : OFFLINE);
      if (labels.length) show(text, labels.includes(wanted) ? wanted : labels[0]);
      if (text !== null && labels.join() !== known) onModels();
      known = text === null ? null : labels.join();
    }
    await new Promise((resolve) => setTimeout(resolve, known && $("engine").offsetWidth ? 250 : 1000));
  }
}
