// Keeps the page current by fetching it again. Without this script, every page still works.
const pause = document.getElementById("pause");
const connection = document.getElementById("connection");
const paused = () => pause.getAttribute("aria-pressed") === "true";

function report(state, text) {
  connection.className = `status ${state}`;
  if (connection.textContent !== text) connection.textContent = text;
}

// Changes only what differs, so that focus, selection, scrolling and tooltips stay put.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.nodeType !== Node.ELEMENT_NODE) {
    old.replaceWith(fresh);
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
  const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
  freshes.forEach((node, i) => (olds[i] ? patch(olds[i], node) : old.append(node)));
  olds.slice(freshes.length).forEach((node) => node.remove());
}

function show(page) {
  const live = document.getElementById("live");
  const link = live.contains(document.activeElement) && document.activeElement.href;
  patch(live, page.getElementById("live"));
  if (link && document.activeElement.href !== link) {
    [...live.querySelectorAll("a")].find((a) => a.href === link)?.focus({ preventScroll: true });
  }
  const agents = document.getElementById("agents");
  const known = new Set([...(agents?.options ?? [])].map((option) => option.value));
  for (const option of [...page.querySelectorAll("#agents option")]) {
    if (!known.has(option.value)) agents?.append(option);
  }
}

async function refresh() {
  const started = performance.now();
  if (!paused() && !document.hidden) {
    try {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
      if (!response.ok) throw new Error();
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      if (!paused()) {
        show(page);
        report("ok", "Live");
      }
    } catch {
      report("failed", "Not updating");
    }
  }
  // A large history is asked less often, so that watching it never loads its database.
  setTimeout(refresh, Math.max(1000, 10 * Math.min(performance.now() - started, 1000)));
}

pause.hidden = false;
pause.addEventListener("click", () => {
  pause.setAttribute("aria-pressed", !paused());
  report(...(paused() ? ["cancelled", "Paused"] : ["ok", "Live"]));
});
report("ok", "Live");
setTimeout(refresh, 1000);
