"""A loopback relay that holds everything back for 1 ms each way: line.py PORT. It prints its own port."""

import socket
import sys
import threading
import time
from contextlib import suppress
from queue import SimpleQueue

DELAY_SECONDS = 0.001


def carry(source, target):
    """Packets travel side by side, as on a wire, so each is late by the delay and no more."""
    under_way = SimpleQueue()

    def deliver():
        with suppress(OSError), target:
            while (packet := under_way.get())[1]:
                time.sleep(max(packet[0] - time.monotonic(), 0))
                target.sendall(packet[1])

    threading.Thread(target=deliver, daemon=True).start()
    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(OSError):
        while data := source.recv(1 << 16):
            under_way.put((time.monotonic() + DELAY_SECONDS, data))
    under_way.put((0, b""))


with socket.create_server(("127.0.0.1", 0)) as listener:
    print(listener.getsockname()[1], flush=True)
    while True:
        ends = listener.accept()[0], socket.create_connection(("127.0.0.1", int(sys.argv[1])))
        for way in (ends, ends[::-1]):
            threading.Thread(target=carry, args=way, daemon=True).start()
