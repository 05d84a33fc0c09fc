// The server draws the page. This keeps it fresh, and sends the form without leaving it.
const byId = (id) => document.getElementById(id);
const form = document.forms[0];
const address = location.origin + location.pathname; // fetch refuses a URL with a password in it
let live = true;

async function fetchPage(options) {
  const query = encodeURIComponent(byId("search").value);
  const reply = await fetch(`${address}?q=${query}`, options).catch(() => {
    throw new Error("The proxy does not answer. Start it, and try again.");
  });
  const text = await reply.text();
  if (!reply.ok && !reply.headers.get("Content-Type")?.startsWith("text/html")) throw new Error(text);
  return new DOMParser().parseFromString(text, "text/html");
}

// A list of queries stands still while someone reads it. All else is always true.
function standsStill(region) {
  const selection = getSelection();
  return (
    region.matches("[data-still]") &&
    (region.querySelector("details[open], :focus-visible") ||
      (!selection.isCollapsed && selection.containsNode(region, true)))
  );
}

const keyOf = (node) => `${node.nodeName} ${node.id ?? ""} ${node.dataset?.key ?? ""}`;

// Only what differs is touched, so the focus and a selection last as long as their element does.
function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  const unused = [...old.childNodes];
  const wanted = [...fresh.childNodes].map((child) => {
    const at = unused.findIndex((each) => keyOf(each) === keyOf(child));
    if (at < 0) return child;
    const [kept] = unused.splice(at, 1);
    update(kept, child);
    return kept;
  });
  for (const child of unused) child.remove();
  wanted.forEach((child, at) => {
    // To move an element would take its focus away, so those before it go behind it instead.
    while (child.parentNode === old && old.childNodes[at] !== child) old.append(old.childNodes[at]);
    if (child.parentNode !== old) old.insertBefore(child, old.childNodes[at] ?? null);
  });
}

async function refresh() {
  const sought = byId("search").value;
  let answers = true;
  try {
    const page = await fetchPage({ signal: AbortSignal.timeout(10000) });
    if (sought !== byId("search").value) return;
    for (const region of document.querySelectorAll("[data-live]")) {
      if (!standsStill(region)) update(region, page.getElementById(region.id));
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

byId("search").addEventListener("input", refresh);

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
