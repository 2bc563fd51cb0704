"""The limit on a request's URL and headers. With httptools, uvicorn would keep any amount of them."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 2**17


class HeadLimit(HttpToolsProtocol):
    """It counts all that comes between pieces of a body, so trailers too, to within one read from the socket."""

    _head_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The URL and the headers may take {MAX_HEAD_BYTES // 2**10} KiB.")

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()
