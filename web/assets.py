"""The pages' styles and scripts. Plotly's script is the one in its installed package."""

import gzip
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles


def add_assets(app: FastAPI) -> None:
    app.add_api_route("/static/plotly.min.js", _plotly, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))


def _plotly(request: Request) -> Response:
    compressed = "gzip" in request.headers.get("accept-encoding", "")
    headers = {"Cache-Control": "max-age=86400", "Vary": "Accept-Encoding"}
    headers |= {"Content-Encoding": "gzip"} if compressed else {}
    return Response(_plotly_script(compressed), headers=headers, media_type="text/javascript")


@cache
def _plotly_script(compressed: bool) -> bytes:
    # Found without importing the package, of which nothing else is used.
    script = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js"))).read_bytes()
    return gzip.compress(script, compresslevel=3) if compressed else script
