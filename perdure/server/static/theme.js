// Light or dark. It follows the system, unless the user has asked for the other.

const THEME = "perdure:theme";
const root = document.documentElement;

export function applyTheme() {
  root.style.colorScheme = localStorage.getItem(THEME) ?? "";
}

export function switchTheme() {
  const other = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
  if (root.style.colorScheme === other) localStorage.removeItem(THEME);
  else localStorage.setItem(THEME, other);
  applyTheme();
}
