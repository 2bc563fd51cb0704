"""Python and curl snippets that look up a result's config."""

import json
import shlex
from urllib.parse import quote, urlencode

from warptune._format import format_value
from warptune.records import Problem, Result


def lookup_snippets(
    result: Result, problem: Problem, url: str, *, has_schema: bool, wants_token: bool
) -> dict[str, str]:
    """By language. With no schema to read them, a problem's values must travel as JSON to keep their types."""
    plain = has_schema and all(isinstance(value, int | float | str) for value in problem.values())
    fields = (
        {name: format_value(value) for name, value in problem.items()} if plain else {"_problem": json.dumps(problem)}
    )
    query = urlencode({"device": result.device, **fields}, quote_via=quote)
    address = f"{url}/v1/configs/{quote(result.kernel, safe='')}?{query}"
    authorization = ' -H "Authorization: Bearer $WARPTUNE_TOKEN"' if wants_token else ""
    return {
        "Python": (
            "from warptune import Client\n\n"
            f"client = Client({url!r})\n"
            f"answer = client.best({result.kernel!r}, {problem!r}, device={result.device!r})\n"
            "print(answer.match, answer.config)"
        ),
        "curl": f"curl {shlex.quote(address)}{authorization}",
    }
