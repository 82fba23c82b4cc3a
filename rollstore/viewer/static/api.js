// Asking the server, and telling the user what went wrong or what happened.

import { $, element } from "./parts.js";

export const NO_ANSWER = "The server does not answer. This page goes on when it is back.";
const NOTICE_MILLISECONDS = 8000;
let noticeTimer = null;
let isRefusal = false;

// With a body it is a POST. Parameters that are null are left out. A failure has the server's message and status.
export async function ask(route, parameters = {}, body = null, signal = null) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => (value ?? null) !== null));
  const post = body && { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  let reply;
  let text;
  try {
    reply = await fetch(`/api/${route}?${query}`, { ...post, signal });
    const isBinary = reply.headers.get("content-type") === "application/octet-stream";
    text = await (isBinary ? reply.arrayBuffer() : reply.text());
  } catch {
    signal?.throwIfAborted();
    throw new Error(NO_ANSWER);
  }
  signal?.throwIfAborted();
  if (text instanceof ArrayBuffer) return text;
  const content = reply.headers.get("content-type") === "application/json" ? JSON.parse(text) : {};
  if (reply.ok) return content;
  const message =
    content.error ?? (reply.status === 409 ? content.detail : `The server answered ${reply.status}: ${text}`);
  throw Object.assign(new Error(message), { status: reply.status });
}

function show(box, message) {
  const close = element("button", { className: "quiet", ariaLabel: "Dismiss", onclick: () => show(box, "") });
  box.replaceChildren(...(message ? [element("span", {}, message), close] : []));
  box.hidden = !message;
}

// An error stays until it is dismissed, the user goes elsewhere or the server is back. An empty one clears it.
export function report(message) {
  isRefusal = false;
  show($("#error"), message);
}

// Why an edit was not made. The episode is often shown anew just then, and the user must still learn of it.
export function refuse(message) {
  report(message);
  isRefusal = true;
}

// Clears what the parts of an episode may have reported.
export const withdraw = () => isRefusal || report("");

// A notice goes by itself.
export function notice(message) {
  show($("#notice"), message);
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => show($("#notice"), ""), NOTICE_MILLISECONDS);
}

addEventListener("unhandledrejection", (event) => {
  if (event.reason?.name === "AbortError") event.preventDefault();
  else report(event.reason?.message ?? String(event.reason));
});
