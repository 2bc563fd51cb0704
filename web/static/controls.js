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

// What is typed goes into the address and the kernels' links, and so outlasts Back, a reload and signing in again.
const LONGEST_QUERY = 32_000;
const draft = document.querySelector("form[data-draft]");
function keepDraft() {
  const typed = new URLSearchParams([...new FormData(draft)].filter(([, value]) => value));
  const preview = draft.querySelector("page-part");
  if ((preview.hidden = String(typed).length > LONGEST_QUERY)) return;
  history.replaceState(null, "", `${draft.getAttribute("action")}?${typed}`);
  preview.setAttribute("src", `${draft.dataset.draft}?${typed}`);
  for (const link of document.querySelectorAll("a[data-kernel]")) {
    typed.set("kernel", link.dataset.kernel);
    link.search = typed;
  }
}
if (draft) {
  draft.addEventListener("input", keepDraft);
  addEventListener("pageshow", keepDraft);
}

// A browser may keep a whole page for Back, also after Sign out.
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted || !document.querySelector("form[action='/logout']")) return;
  document.body.hidden = true;
  location.reload();
});

document.querySelector("#about-problem, [aria-invalid]")?.focus();
