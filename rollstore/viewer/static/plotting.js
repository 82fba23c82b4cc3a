// Charts by Plotly.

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
