// What the table and the player share. Stored text only ever becomes a text node.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function written(value) {
  if (value === null || value === undefined) return "";
  return typeof value === "number" && !Number.isInteger(value) ? String(+value.toPrecision(5)) : String(value);
}

export function report(message) {
  $("#error").textContent = message;
  $("#error").hidden = !message;
}

export async function ask(route, parameters, body) {
  const options = body && { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const reply = await fetch(`/api/${route}?${new URLSearchParams(parameters)}`, options);
  const content = await reply.json();
  if (!reply.ok) throw new Error(content.error ?? JSON.stringify(content));
  return content;
}

// Plotly reads tags in titles and names, and templates in what it shows on hover.
export const literal = (text) => String(text).replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);

export const MARGIN = { l: 48, r: 10, t: 22, b: 20 };

export function plot(target, title, traces, xaxis = {}) {
  const grid = { gridcolor: "#eceef2", zeroline: false, fixedrange: true };
  const layout = {
    title: { text: literal(title), x: 0.01, y: 0.97, yanchor: "top", font: { size: 12 } },
    font: { family: "system-ui, sans-serif", size: 10, color: "#475063" },
    colorway: ["#2f62d9", "#e07b1a", "#17803d", "#9c4dcc", "#c4320a", "#0e9aa7", "#8a6d3b", "#667085"],
    margin: { ...MARGIN, autoexpand: false },
    showlegend: false,
    xaxis: { ...grid, ...xaxis },
    yaxis: grid,
  };
  return Plotly.react(target, traces, layout, { displayModeBar: false, responsive: true });
}

addEventListener("unhandledrejection", (event) => report(event.reason.message));
