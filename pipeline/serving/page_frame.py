"""The header and the elements that the pages share.

Text from a model or a file only ever goes into a `ui.label`, which never interprets it as markup.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nicegui import ui

from trueup.stages.engine.runtime.console import printable

PAGE_TITLES = {"/": "Chat", "/side-by-side": "Side by side", "/label": "Label", "/test": "Test"}
MAX_INPUT_LENGTH = "maxlength=100000"
_ROLE_CLASSES = {"user": "self-end bg-blue-1", "system": "text-grey-7"}
_STYLE = """
body { background: #f8fafc; color: #0f172a; font-size: 15px; }
.plain-text { white-space: pre-wrap; word-break: keep-all; overflow-wrap: anywhere; unicode-bidi: plaintext; }
.columns { display: grid; width: 100%; gap: 12px; }
.columns { grid-template-columns: repeat(auto-fit, minmax(min(340px, 100%), 1fr)); }
"""


@contextmanager
def page_frame(path: str) -> Iterator[None]:
    """Draw the navigation bar. Elements created inside the block go into the page's main column."""
    ui.page_title(f"{PAGE_TITLES[path]} · trueup")
    ui.colors(primary="#2563eb")
    ui.add_css(_STYLE)
    with ui.header().classes("items-center gap-4 bg-white text-black py-2").props("bordered"):
        ui.label("trueup").classes("text-lg font-bold")
        for target, title in PAGE_TITLES.items():
            style = "font-bold text-primary" if target == path else "text-grey-8"
            ui.link(title, target).classes(f"no-underline {style}")
    with ui.column().classes("w-full max-w-5xl mx-auto"):
        yield


def card() -> ui.card:
    return ui.card().props("flat bordered").classes("w-full gap-2")


def plain_text(text: str) -> ui.label:
    return ui.label(printable(text)).classes("plain-text")


def message_bubble(role: str, text: str) -> ui.label:
    return plain_text(text).classes(f"rounded-lg px-3 py-2 {_ROLE_CLASSES.get(role, 'bg-grey-2')}")


def on_enter(field: ui.input, handler: Callable[[], None]) -> None:
    """Call the handler on Enter, unless that key only completes a Korean syllable in an input method."""
    field.on("keydown.enter", handler, js_handler="(event) => event.isComposing || emit()")
