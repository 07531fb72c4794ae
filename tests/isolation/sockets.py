"""Raw HTTP over loopback sockets, for requests that a client library would not send."""

import json
import socket
from http.client import HTTPResponse
from urllib.parse import urlsplit


def connect(url, data=b""):
    connection = socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=30)
    connection.sendall(data)
    return connection


def encode_post_headers(path, content_length, headers=None):
    fields = {"Host": "127.0.0.1", "Content-Length": content_length, **(headers or {})}
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode()


def read_response(connection):
    """Return the status and JSON body of the next response."""
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.load(response)
