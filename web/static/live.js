// Keeps a page current for as long as its <main> names an interval. The server renders everything.
const main = document.querySelector("main");
const offline = document.getElementById("offline");

// Changes only what differs, so that focus, selection and scroll positions survive.
function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeName !== fresh.nodeName || shown.id !== fresh.id || !(shown instanceof Element)) return shown.replaceWith(fresh);
  for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  // A custom element makes its own children.
  if (!shown.localName.includes("-")) updateChildren(shown, fresh);
}

function updateChildren(shown, fresh) {
  const [before, after] = [[...shown.childNodes], [...fresh.childNodes]];
  after.forEach((child, at) => (at < before.length ? update(before[at], child) : shown.append(child)));
  before.slice(after.length).forEach((child) => child.remove());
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
        await pause(3000);
        if (!this.isConnected) break;
      }
    }
    this.#loading = false;
  }
});

async function refresh() {
  const page = await load(location.origin + location.pathname + location.search);
  document.title = page.title;
  update(main, page.querySelector("main"));
}

async function keepCurrent() {
  while (main.dataset.refreshMs) {
    await pause(Number(main.dataset.refreshMs));
    if (!document.hidden) offline.hidden = await refresh().then(() => true, () => false);
  }
}

keepCurrent();
