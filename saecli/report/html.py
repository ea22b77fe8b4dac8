"""Self-contained HTML pages: no script, and every picture inside the file."""

import base64
from datetime import UTC, datetime
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from saecli.report import charts, wording
from saecli.report.blocks import Report
from saecli.report.text import printable
from saecli.workflows.apply import to_png


def written(report: Report) -> str:
    return render(
        "report.html", report=report, svg=svg, date=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    )


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("saecli.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
    )
    environment.filters["png"] = lambda pixels: data_url("image/png", to_png(pixels))
    return environment.get_template(template).render(wording=wording, **values)


def svg(figure: Figure) -> Markup:
    return data_url("image/svg+xml", charts.to_bytes(figure, "svg"))


def data_url(media_type: str, content: bytes) -> Markup:
    return Markup(f"data:{media_type};base64,{base64.b64encode(content).decode()}")
