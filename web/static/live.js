// Keeps a page current for as long as its <main> names an interval. The server renders everything.
const main = document.querySelector("main");
const offline = document.getElementById("offline");

// Nodes with one key are the same thing at two times. So a row keeps its focus while new ones arrive above it.
const NAMING = ["id", "class", "name", "href", "action"];
const keyOf = (node) => [node.nodeName, ...(node instanceof Element ? NAMING.map((name) => node.getAttribute(name)) : []),
  node instanceof HTMLOptionElement && node.value].join();
const hasFocus = (node) => node.contains(document.activeElement);
const chosen = new WeakSet();
document.addEventListener("change", ({ target }) => chosen.add(target));

// Changes only what differs, so that focus, choices, selection and scroll positions survive.
function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (!(shown instanceof Element)) return void (shown.data = fresh.data);
  if (shown instanceof HTMLDetailsElement) fresh.open = shown.open;
  for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  // A custom element makes its own children.
  if (shown.localName.includes("-")) return;
  const choice = chosen.has(shown) && shown.value;
  updateChildren(shown, fresh);
  if (choice && [...(shown.options ?? [])].some((option) => option.value === choice)) shown.value = choice;
}

function updateChildren(shown, fresh) {
  const spare = new Map();
  for (const child of shown.childNodes) spare.set(keyOf(child), [...(spare.get(keyOf(child)) ?? []), child]);
  const wanted = [...fresh.childNodes].map((child) => {
    const kept = spare.get(keyOf(child))?.shift();
    if (kept) update(kept, child);
    return kept ?? child;
  });
  for (const child of [...spare.values()].flat()) {
    // A row of a log stays true after newer ones have pushed it off the page.
    if ("log" in shown.dataset && hasFocus(child)) wanted.push(child);
    else child.remove();
  }
  let next = shown.firstChild;
  for (const child of wanted) {
    // A node that is moved loses the focus, so the others move around it.
    if (child === next || hasFocus(child)) next = child.nextSibling;
    else shown.insertBefore(child, next);
  }
}

async function load(url) {
  const response = await fetch(url);
  if (response.status === 401) location.reload();
  if (!response.ok) throw new Error(response.statusText);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));

// A slower part of a page. It is fetched apart, and again whenever its `src` changes.
customElements.define("page-part", class extends HTMLElement {
  static observedAttributes = ["src"];
  #shown;
  #loading = false;

  async attributeChangedCallback() {
    if (this.#loading) return;
    this.#loading = true;
    for (let src; (src = this.getAttribute("src")) !== this.#shown; ) {
      try {
        updateChildren(this, (await load(src)).body);
        this.#shown = src;
      } catch {
        if (src === this.getAttribute("src")) await pause(3000);
        if (!this.isConnected) break;
      }
    }
    this.#loading = false;
  }
});

async function refresh() {
  const page = await load(location.origin + location.pathname + location.search);
  document.title = page.title;
  const focused = document.activeElement;
  update(main, page.querySelector("main"));
  // A job's link moves from the queue to another table.
  if (!focused.isConnected) [...main.querySelectorAll("a")].find((link) => link.href === focused.href)?.focus({ preventScroll: true });
}

async function keepCurrent() {
  while (main.dataset.refreshMs) {
    await pause(Number(main.dataset.refreshMs));
    if (!document.hidden) offline.hidden = await refresh().then(() => true, () => false);
  }
}

keepCurrent();
