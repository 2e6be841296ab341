"""Anyone can send a signal, with anything in it. What is neither bare nor a note from the SDK is ignored."""

from typing import Any

from perdure.plans import Note


def is_bare(args: tuple[Any, ...]) -> bool:
    return all(arg in (None, "", {}) for arg in args)


def note_in(args: tuple[Any, ...], session: str) -> Note | None:
    """The note, if it is for this session's family. Sub-agents get their root's notes."""
    match args:
        case [{"session": str(root), "ticket": int(ticket), **rest}] if root == session.partition(".")[0]:
            note: Note = {"session": root, "ticket": ticket}
            if isinstance(call := rest.get("call"), str):
                note["call"] = call
            return note
    return None
