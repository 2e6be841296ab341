"""Small operations on text that users and models wrote."""

MAX_BYTES = 32 * 1024 * 1024
"""The most that one message, reply or tool result may hold."""


def well_formed(text: str) -> str:
    """Join surrogate pairs and replace lone surrogates, which no encoding can carry, by U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def byte_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def shorten(text: str, limit: int) -> str:
    """Keep the first `limit` bytes, and mark a cut with an ellipsis."""
    kept = text[:limit].encode(errors="replace")[:limit].decode(errors="ignore")
    return kept if len(kept) == len(text) else f"{kept}…"


def cut_middle(text: str, limit: int | None) -> str:
    """Keep `limit` characters from the two ends, and say how many went."""
    if limit is None or len(text) <= limit:
        return text
    tail = limit // 2
    return f"{text[: limit - tail]}\n[... {len(text) - limit} characters cut ...]\n{text[len(text) - tail :]}"
