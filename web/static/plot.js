// <plotly-figure figure="JSON"> draws a figure in the page's colours. Plotly's script is loaded when one first appears.
let loading;
const plotly = () => (loading ??= new Promise((resolve, reject) => {
  const src = `/static/plotly.min.js${new URL(import.meta.url).search}`;
  document.head.append(Object.assign(document.createElement("script"), { src, onload: resolve, onerror: reject }));
}));

const axis = { gridcolor: "var(--grid)", zeroline: false, automargin: true, title: { standoff: 8 } };
const template = JSON.stringify({
  layout: {
    paper_bgcolor: "var(--surface)",
    plot_bgcolor: "var(--surface)",
    font: { family: "system-ui, sans-serif", size: 11, color: "var(--muted)" },
    margin: { l: 10, r: 10, t: 10, b: 10 },
    showlegend: false,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", maxheight: 0.35, tracegroupgap: 0 },
    hovermode: "closest",
    hoverlabel: { bgcolor: "var(--inset)", bordercolor: "var(--line)", font: { color: "var(--text)" } },
    xaxis: axis,
    yaxis: axis,
  },
});

// Plotly takes no CSS variables.
function themed(json) {
  const style = getComputedStyle(document.documentElement);
  return JSON.parse(json, (_, value) => {
    const name = typeof value === "string" && /^var\((--[\w-]+)\)$/.exec(value)?.[1];
    return (name && style.getPropertyValue(name).trim()) || value;
  });
}

customElements.define("plotly-figure", class extends HTMLElement {
  static observedAttributes = ["figure"];
  #canvas = document.createElement("div");

  attributeChangedCallback() {
    this.draw();
  }

  async draw() {
    await plotly();
    if (!this.isConnected) return;
    const isNew = !this.#canvas.isConnected;
    if (isNew) this.append(this.#canvas);
    const { data, layout } = themed(this.getAttribute("figure"));
    // On a touch screen a drag must scroll the page.
    if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false;
    const config = { displayModeBar: false, responsive: true, showTips: true };
    await Plotly.react(this.#canvas, data, { ...layout, template: themed(template), uirevision: "kept" }, config);
    if (isNew) this.#canvas.on("plotly_click", ({ points: [point] }) => point.customdata && location.assign(point.customdata));
  }

  disconnectedCallback() {
    window.Plotly?.purge(this.#canvas);
  }
});

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  document.querySelectorAll("plotly-figure").forEach((figure) => figure.draw());
});
