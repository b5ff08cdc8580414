"""Options that several commands have."""

from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Examples = Annotated[str | None, typer.Option(metavar="FILE", help="Texts with answers, to prompt with.")]
Shots = Annotated[int | None, typer.Option(min=1, metavar="N", help="How many of them.  [default: 8]")]
