"""A loopback proxy in front of PostgreSQL that loses, swallows or delays traffic."""

import re
import socket
import threading
import time
from contextlib import suppress

import pytest
from psycopg.conninfo import conninfo_to_dict

from dtpg.store.sandbox import changed_url

_READY_FOR_QUERY = b"Z\0\0\0\x05I"
_LISTEN = b'listen "dtpg_'
_PARSE = re.compile(rb"P\0...([^\0]+)\0([^\0]*)", re.DOTALL)
_BIND = re.compile(rb"B....\0([^\0]+)\0", re.DOTALL)


class Proxy:
    def __init__(self, url, delay=0.0):
        """`delay` is added to each request, and so to each round trip."""
        target = conninfo_to_dict(url)
        self._host, self._port = target.get("host", "localhost"), int(target.get("port", 5432))
        self._delay = delay
        self._listener = socket.create_server(("127.0.0.1", 0))
        port = self._listener.getsockname()[1]
        self.url = changed_url(
            url, host="127.0.0.1", port=port, sslmode="disable", gssencmode="disable"
        )
        self._links = set()
        self._traps = []
        self._lock = threading.Lock()
        self._is_swallowing = False
        self.reply_bytes = 0
        """How much the server has sent in all."""
        threading.Thread(target=self._accept, daemon=True).start()

    def lose_reply(self, *words, until=None):
        """The next request with these words commits, and its connection closes unanswered.

        With `until`, an event, it closes only once that is set.
        """
        return self._trap(words, is_forwarded=True, until=until)

    def lose_request(self, *words):
        return self._trap(words, is_forwarded=False)

    def swallow(self):
        """Acknowledge and forward nothing, as a vanished host does. Open connections stay so."""
        self._is_swallowing = True
        for link in list(self._links):
            link.is_dead = True

    def swallow_from(self, *words):
        """The same for the connection of the next request with these words, from that on."""
        return self._trap(words, is_forwarded=False, is_silent=True)

    def swallow_listeners(self):
        """The same for the connections that listen for notifications, and for no other."""
        for link in list(self._links):
            link.is_dead |= link.is_listening

    def listeners(self):
        """How many connections listen, and would be heard."""
        return sum(link.is_listening and not link.is_dead for link in list(self._links))

    def recover(self):
        self._is_swallowing = False

    def cut(self):
        for link in list(self._links):
            link.close()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _trap(self, words, is_forwarded, until=None, is_silent=False):
        """Returns an event that is set once it has sprung."""
        sprung = threading.Event()
        self._traps.append(
            (
                [w if isinstance(w, bytes) else w.encode() for w in words],
                is_forwarded,
                sprung,
                until,
                is_silent,
            )
        )
        return sprung

    def _spring(self, data):
        with self._lock:
            for trap in self._traps:
                if all(word in data for word in trap[0]):
                    self._traps.remove(trap)
                    return trap[1:]
        return None

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                try:
                    link = _Link(client, self._connect(), self._is_swallowing)
                except OSError:
                    client.close()
                    continue
                self._links.add(link)
                for pump in (self._requests, self._replies):
                    threading.Thread(target=self._pump, args=(pump, link), daemon=True).start()

    def _connect(self):
        if not self._host.startswith("/"):
            server = socket.create_connection((self._host, self._port))
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return server
        server = socket.socket(socket.AF_UNIX)
        try:
            server.connect(f"{self._host}/.s.PGSQL.{self._port}")
        except OSError:
            server.close()
            raise
        return server

    def _pump(self, pump, link):
        with suppress(OSError):
            pump(link)
        if not link.is_dead:  # else the other side must not learn of it
            link.close()
            self._links.discard(link)

    def _requests(self, link):
        while data := link.client.recv(1 << 18):
            if link.is_dead:
                continue
            request = link.spelled_out(data)
            if self._traps and (trap := self._spring(request)):
                is_forwarded, link.loses_reply, link.stays_until, link.is_dead = trap
                if not is_forwarded:
                    link.loses_reply.set()
                    return
            if self._delay:
                time.sleep(self._delay)
            link.server.sendall(data)
            link.is_listening |= _LISTEN in request

    def _replies(self, link):
        while data := link.server.recv(1 << 18):
            with self._lock:
                self.reply_bytes += len(data)
            if link.loses_reply is not None:
                if _READY_FOR_QUERY in data:
                    link.loses_reply.set()
                    if link.stays_until is not None:
                        link.stays_until.wait()
                    return
            elif not link.is_dead:
                link.client.sendall(data)


class _Link:
    def __init__(self, client, server, is_dead):
        self.client, self.server, self.is_dead = client, server, is_dead
        self.loses_reply = self.stays_until = None
        self.is_listening = False
        self._statements = {}

    def spelled_out(self, data):
        """A prepared statement's text counts where it is run, and not where it is prepared."""
        if prepared := _PARSE.match(data):
            self._statements[prepared[1]] = prepared[2]
            return b""
        bound = _BIND.match(data)
        return self._statements.get(bound[1], b"") + data if bound else data

    def close(self):
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()


@pytest.fixture
def proxy(url):
    made = Proxy(url)
    yield made
    made.close()
