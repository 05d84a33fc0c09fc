// The server draws the page. This keeps it fresh, and sends the form without leaving it.
const byId = (id) => document.getElementById(id);
const form = document.forms[0];
const address = location.origin + location.pathname; // fetch refuses a URL with a password in it
const drawn = new Map();
let live = true;

async function fetchPage(options) {
  const reply = await fetch(address, options);
  const text = await reply.text();
  if (!reply.ok) throw new Error(text);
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

async function refresh() {
  try {
    if (!live || document.hidden) return;
    const page = await fetchPage({ signal: AbortSignal.timeout(10000) });
    for (const region of document.querySelectorAll("[data-live]")) {
      const fresh = page.getElementById(region.id);
      if (drawn.get(region.id) === fresh.innerHTML || inUse(region)) continue;
      drawn.set(region.id, fresh.innerHTML);
      region.replaceChildren(...fresh.childNodes);
    }
    byId("offline").hidden = true;
  } catch {
    byId("offline").hidden = false;
  } finally {
    setTimeout(refresh, 2000);
  }
}

byId("pause").hidden = false;
byId("pause").addEventListener("click", (event) => {
  live = !live;
  event.target.textContent = live ? "Pause" : "Resume";
});

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const plan = byId("plan");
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
  } else if (event.key === "/") {
    event.preventDefault();
    form.sql.focus();
  }
});

setTimeout(refresh, 2000);
