"""Builds the header that gives a response its file name."""

from urllib.parse import quote


def build_download_headers(file_name: str) -> dict[str, str]:
    """Return Content-Disposition as in RFC 6266. `file_name` must have no quote or backslash."""
    ascii_name = file_name.encode("ascii", "replace").decode().replace("?", "-")
    value = f'attachment; filename="{ascii_name}"'
    if ascii_name != file_name:
        value += f"; filename*=UTF-8''{quote(file_name)}"
    return {"Content-Disposition": value}
