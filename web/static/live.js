// Keeps a page current for as long as its <main> names an interval. The server renders everything.
const main = document.querySelector("main");
const offline = document.getElementById("offline");

// Replaces only what changed, so that focus, selection and scroll positions survive elsewhere.
function update(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (!shown.hasChildNodes() || !shown.cloneNode().isEqualNode(fresh.cloneNode())) return shown.replaceWith(fresh);
  const [before, after] = [[...shown.childNodes], [...fresh.childNodes]];
  after.forEach((child, at) => (at < before.length ? update(before[at], child) : shown.append(child)));
  before.slice(after.length).forEach((child) => child.remove());
}

async function refresh() {
  const response = await fetch(location.origin + location.pathname + location.search);
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.querySelector("main");
  document.title = page.title;
  main.dataset.refreshMs = fresh.dataset.refreshMs;
  update(main, fresh);
}

while (main.dataset.refreshMs) {
  await new Promise((resume) => setTimeout(resume, Number(main.dataset.refreshMs)));
  if (!document.hidden) offline.hidden = await refresh().then(() => true, () => false);
}
