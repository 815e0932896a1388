"""Servers on loopback that misbehave when told to."""

import contextlib
import http.client
import http.server
import threading


class Relay(http.server.BaseHTTPRequestHandler):
    """Passes requests on to another local server. Replies to GET suffer the server's `faults`, one each."""

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as connection:
            connection.request(
                self.command, self.path, body, {key: value for key, value in self.headers.items() if key != "Expect"}
            )
            reply = connection.getresponse()
            data = reply.read()
        watched = self.command == "GET" and self.path.endswith(self.server.watched)
        fault = self.server.faults.pop() if watched and self.server.faults else None
        if watched:
            self.server.fetched.append(self.path)
        if fault == "fail":
            return self.send_error(500)
        self.send_response(reply.status)
        for key, value in reply.getheaders():
            if key.lower() not in ("server", "date", "connection") and "checksum" not in key.lower():
                self.send_header(key, value)
        self.send_header("Connection", "close")
        self.end_headers()
        return self.wfile.write({"cut": data[: len(data) // 2], "alter": data[::-1]}.get(fault, data))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(handler, **attributes):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes)
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def relay_to(port):
    return serving(Relay, target=port, faults=[], fetched=[], watched=".tokens")
