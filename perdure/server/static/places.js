// The console's own addresses. They are fragments, so the server needs to know only one page.

export const START = "#/";
export const INBOX = "#/approvals";
const SESSION = "#/sessions/";

export const placeOf = (id) => SESSION + encodeURIComponent(id);

export function openSessionId() {
  if (!location.hash.startsWith(SESSION)) return null;
  const encoded = location.hash.slice(SESSION.length);
  try {
    return decodeURIComponent(encoded);
  } catch {
    return encoded;
  }
}
