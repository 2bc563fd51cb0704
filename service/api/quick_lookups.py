"""The quick way through `GET /v1/configs/{kernel}`. What is unusual or wrong goes on to the route."""

from collections.abc import Mapping
from functools import cached_property, lru_cache
from urllib.parse import unquote_plus

from fastapi.concurrency import run_in_threadpool
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warptune.errors import WarptuneError
from warptune.records import Device
from warptune.service.api.kept_replies import Kept, KeptReplies
from warptune.service.api.record_batches import RecordBatches
from warptune.service.operations import Operations
from warptune.service.operations.catalog import is_opaque
from warptune.service.operations.drafts import Drafts, Lookup, NotReady

_FOLDER = "/v1/configs/"
_NOT_THE_PROBLEMS = ("device", "_triton", "_fingerprint")
_LONGEST_QUERY = 2048
_JSON = (b"content-type", b"application/json")


def read_lookup(parameters: Mapping[str, str]) -> Lookup:
    problem = dict(parameters)
    device, triton, listed = problem.pop("device", None), problem.pop("_triton", None), problem.pop("_fingerprint", "")
    return Lookup(problem, device, (triton, list(filter(None, listed.split(","))) or None))


class QuickLookups:
    """The innermost middleware: FastAPI's routing and parsing would cost as much again as the lookup.

    Every reply waits for a batch, which tells of new results. So none is older than its request.
    """

    def __init__(self, app: ASGIApp, operations: Operations, route: BaseRoute) -> None:
        self._app, self._operations, self._route = app, operations, route
        self._shelves = operations.catalog.shelves
        self._batches = RecordBatches(operations.database, self._shelves)
        self._kept = KeptReplies()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "GET" or not scope["path"].startswith(_FOLDER):
            return await self._app(scope, receive, send)
        kernel, query = scope["path"][len(_FOLDER) :], scope["query_string"]
        key = kernel, query, self._operations.catalog.edition
        try:
            kept = self._kept.get(key)
            if kept is None or not await self._holds(kept):
                if (lookup := _plain_lookup(query)) is None:
                    raise _Unusual
                kept = await self._from_shelf(kernel, lookup) or await self._blank(lookup)
                if kept.body:
                    self._kept.keep(key, kept)
        except (WarptuneError, _Unusual):
            return await self._app(scope, receive, send)
        if not kept.body:
            return await self._app(scope, receive, self._keeping(key, kept, send))
        scope["route"] = self._route
        headers = [(b"content-length", b"%d" % len(kept.body)), _JSON]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        return await send({"type": "http.response.body", "body": kept.body})

    @cached_property
    def _drafts(self) -> Drafts:
        return Drafts(self._operations)

    async def _holds(self, kept: Kept) -> bool:
        await self._batches.fetch()
        is_current = kept.place.is_unchanged_since(kept.as_of) if kept.place else kept.as_of == self._shelves.mark
        return is_current and kept.device is await self._device(kept.device_name)

    async def _from_shelf(self, kernel: str, lookup: Lookup) -> Kept | None:
        for is_retry in () if is_opaque(kernel) else (False, True):
            try:
                draft = self._drafts.draft(kernel, lookup, wait=False)
            except NotReady:
                draft = await run_in_threadpool(self._drafts.draft, kernel, lookup, wait=True)
            if draft is None:
                break
            record = await self._batches.fetch(draft.result_id)
            # A second draft is made after the first fetch, so it is new enough whatever has arrived since.
            if record and (is_retry or draft.place.is_unchanged_since(draft.changes)):
                return Kept(draft.with_record(record), lookup.device, draft.device, draft.place, draft.changes)
        return None

    async def _blank(self, lookup: Lookup) -> Kept:
        """For an answer that the route works out: a default, or one for an opaque kernel."""
        await self._batches.fetch()
        return Kept(b"", lookup.device, await self._device(lookup.device), None, self._shelves.mark)

    def _keeping(self, key: tuple[str, bytes, int], blank: Kept, send: Send) -> Send:
        status = None

        async def keep_and_send(message: Message) -> None:
            nonlocal status
            if status == 200 and not message.get("more_body"):
                self._kept.keep(key, blank._replace(body=message["body"]))
            status = message.get("status")
            await send(message)

        return keep_and_send

    async def _device(self, name: str | None) -> Device:
        try:
            return self._drafts.device(name, wait=False)
        except NotReady:
            return await run_in_threadpool(self._drafts.device, name, wait=True)


class _Unusual(Exception):
    pass


def _plain_lookup(query: bytes) -> Lookup | None:
    """None for what the route might refuse or read otherwise."""
    if len(query) > _LONGEST_QUERY or not query.isascii() or b"%00" in query or b"\0" in query:
        return None
    pairs = query.decode().split("&")
    parameters = dict(map(_parameter, pairs))
    return read_lookup(parameters) if len(parameters) == len(pairs) and "" not in parameters else None


@lru_cache(maxsize=2048)
def _parameter(pair: str) -> tuple[str, str]:
    name, _, value = pair.partition("=")
    is_plain = name.isidentifier() and (name[0] != "_" or name == "_problem" or name in _NOT_THE_PROBLEMS)
    return name if is_plain else "", unquote_plus(value)
