// The server draws the page. This keeps it fresh, and sends the form without leaving it.
const byId = (id) => document.getElementById(id);
const form = document.forms[0];
const address = location.origin + location.pathname; // fetch refuses a URL with a password in it
let live = true;

async function fetchPage(options) {
  const reply = await fetch(`${address}?q=${encodeURIComponent(byId("search")?.value ?? "")}`, options);
  const text = await reply.text();
  if (!reply.ok && !reply.headers.get("Content-Type")?.startsWith("text/html")) throw new Error(text);
  return new DOMParser().parseFromString(text, "text/html");
}

// What someone is reading or copying is not pulled from under them.
function inUse(region) {
  const selection = getSelection();
  return (
    region.querySelector("details[open], :focus-visible") ||
    (!selection.isCollapsed && selection.containsNode(region, true))
  );
}

// Elements with an id are updated one by one, so that one in use holds no other back.
function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  old.className = fresh.className;
  if (!fresh.querySelector(":scope > [id]")) {
    if (!inUse(old)) old.replaceChildren(...fresh.childNodes);
    return;
  }
  const wanted = [...fresh.children].map((child) => {
    const kept = child.id && byId(child.id);
    if (!kept || kept.parentNode !== old) return child;
    update(kept, child);
    return kept;
  });
  for (const child of [...old.childNodes]) if (!wanted.includes(child)) child.remove();
  wanted.forEach((child, at) => old.children[at] === child || old.insertBefore(child, old.children[at] ?? null));
}

async function refresh() {
  const sought = byId("search")?.value;
  let answers = true;
  try {
    const page = await fetchPage({ signal: AbortSignal.timeout(10000) });
    if (sought !== byId("search")?.value) return;
    for (const region of document.querySelectorAll("[data-live]")) {
      update(region, page.getElementById(region.id));
    }
  } catch {
    answers = false;
  }
  byId("offline").hidden = byId("gone").hidden = answers;
  byId("verdict").hidden = byId("state").hidden = !answers;
}

async function keepFresh() {
  if (live && !document.hidden) await refresh();
  setTimeout(keepFresh, 2000);
}

byId("search")?.addEventListener("input", refresh);

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("button.copy")) return;
  const command = target.previousElementSibling;
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(command.textContent);
  } else { // over plain HTTP to another host
    getSelection().selectAllChildren(command);
    document.execCommand("copy");
  }
  target.textContent = "Copied";
});

byId("pause").hidden = false;
byId("pause").addEventListener("click", (event) => {
  live = !live;
  event.target.textContent = live ? "Pause" : "Resume";
});

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const plan = byId("plan");
  plan.className = "quiet";
  plan.textContent = "Asking ClickHouse…";
  try {
    const page = await fetchPage({ method: "POST", body: new URLSearchParams(new FormData(form)) });
    plan.className = page.getElementById("plan").className;
    plan.textContent = page.getElementById("plan").textContent;
  } catch (error) {
    plan.className = "bad";
    plan.textContent = error.message;
  }
});

document.addEventListener("keydown", (event) => {
  if (event.target === form.sql) {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  } else if (event.key === "/" && event.target !== byId("search")) {
    event.preventDefault();
    form.sql.focus();
  }
});

setTimeout(keepFresh, 2000);
