"""A loopback relay to a server that the test started, which can cut the line at a chosen request."""

import select
import socket
import socketserver
import threading
from contextlib import suppress


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.port = ("127.0.0.1", port), self.server_address[1]
        # Given each request's bytes: "before" drops it, "after" delivers it and drops the reply.
        self.cut = lambda request: None
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(self.server.target) as server:
            for end in (server, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([self.request, server], [], [])[0][0]
                data = source.recv(1 << 20)
                cut = self.server.cut(data) if data and source is self.request else None
                if not data or cut == "before":
                    return
                (self.request if source is server else server).sendall(data)
                if cut == "after":
                    select.select([server], [], [], 1)
                    return
