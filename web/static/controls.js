// Copy buttons, and manners for forms. Every page works without this.
document.addEventListener("click", async ({ target }) => {
  if (!target.matches("button.copy")) return;
  const text = target.closest(".snippet").querySelector("pre");
  getSelection().selectAllChildren(text);
  // Browsers lend the clipboard only to HTTPS and loopback.
  const copied = await navigator.clipboard?.writeText(text.textContent).then(() => true, () => false);
  target.textContent = copied ? "Copied" : "Selected";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});

// A double click must not queue two jobs.
let sent = new WeakSet();
document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (sent.has(event.target)) event.preventDefault();
  sent.add(event.target);
});
for (const type of ["pageshow", "input"]) addEventListener(type, () => (sent = new WeakSet()));

document.querySelector("#about-problem, [aria-invalid]")?.focus();
