"""What the pages have in common. Text goes into labels only, which never read it as markup."""

from collections.abc import Iterator
from contextlib import contextmanager

from nicegui import ui

from trueup.stages.engine.runtime.console import printable

PAGES = {"/": "Chat", "/side-by-side": "Side by side", "/label": "Label", "/test": "Test"}
_STYLE = """
body { background: #f8fafc; color: #0f172a; font-size: 15px; }
.said { white-space: pre-wrap; word-break: keep-all; overflow-wrap: anywhere; unicode-bidi: plaintext; }
.columns { display: grid; width: 100%; gap: 12px; }
.columns { grid-template-columns: repeat(auto-fit, minmax(min(340px, 100%), 1fr)); }
"""


@contextmanager
def frame(path: str) -> Iterator[None]:
    ui.page_title(f"{PAGES[path]} · trueup")
    ui.colors(primary="#2563eb")
    ui.add_css(_STYLE)
    with ui.header().classes("items-center gap-4 bg-white text-black py-2").props("bordered"):
        ui.label("trueup").classes("text-lg font-bold")
        for target, title in PAGES.items():
            ui.link(title, target).classes(
                "no-underline " + ("font-bold text-primary" if target == path else "text-grey-8")
            )
    with ui.column().classes("w-full max-w-5xl mx-auto"):
        yield


def card() -> ui.card:
    return ui.card().props("flat bordered").classes("w-full gap-2")


def said(text: str = "") -> ui.label:
    return ui.label(printable(text)).classes("said")


def turn(role: str, text: str = "") -> ui.label:
    return said(text).classes(
        "rounded-lg px-3 py-2 "
        + {"user": "self-end bg-blue-1", "system": "text-grey-7"}.get(role, "bg-grey-2")
    )
