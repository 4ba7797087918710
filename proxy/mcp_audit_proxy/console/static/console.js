// Every page works without this. It refreshes what is live, and takes the key from the link that `ui` prints.
"use strict";

function signInByLink() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  const form = document.getElementById("sign-in");
  if (!key) return;
  history.replaceState(null, "", location.pathname + location.search);
  if (form) {
    form.elements.token.value = key;
    form.submit();
  }
}

function inUse(part) {
  const selection = getSelection();
  return part.querySelector(":focus-visible, :active") || (!selection.isCollapsed && part.contains(selection.anchorNode));
}

async function keepFresh(part) {
  let shown = part.innerHTML;
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, part.dataset.every * 1000));
    if (document.hidden) continue;
    const response = await fetch(location.href).catch(() => null);
    if (response?.status === 401) return location.reload();
    const text = response?.ok ? await response.text().catch(() => "") : "";
    const fresh = new DOMParser().parseFromString(text, "text/html").getElementById(part.id);
    part.classList.toggle("stale", !fresh);
    if (!fresh || fresh.innerHTML === shown || inUse(part)) continue;
    shown = fresh.innerHTML;
    for (const row of fresh.querySelectorAll("tr[id]")) row.classList.toggle("new", !document.getElementById(row.id));
    part.replaceChildren(...fresh.childNodes);
  }
}

function start() {
  signInByLink();
  document.querySelectorAll("[data-every]").forEach(keepFresh);
}

if (document.readyState === "loading") addEventListener("DOMContentLoaded", start);
else start();
addEventListener("hashchange", signInByLink);

addEventListener("keydown", (event) => {
  const search = document.querySelector("[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, select")) {
    event.preventDefault();
    search.select();
    search.focus();
  }
});

// A link to a list should say only what it is filtered by.
addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});
