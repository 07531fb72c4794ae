"""Content-addressed blobs for bodies too large for a row or item. A blob is written before its reference."""

from collections import deque
from hashlib import sha256

from azure.storage.blob.aio import ContainerClient

from adapters.azure.calls import EntityNotFoundError, call_azure
from domain.errors import ServiceUnavailableError

_SERVICE = "The blob container"


class BlobStore:
    def __init__(self, container: ContainerClient) -> None:
        self._container = container
        # Claiming a row rewrites its command, which need not be uploaded again.
        self._recent_names: deque[str] = deque(maxlen=256)

    async def put(self, body: bytes) -> str:
        name = sha256(body).hexdigest()
        if name not in self._recent_names:
            await self.put_named(name, body)
            self._recent_names.append(name)
        return name

    async def get(self, name: str) -> bytes:
        if (body := await self.get_named(name)) is None:
            raise ServiceUnavailableError(f"The blob {name} is missing. Restore it.")
        if sha256(body).hexdigest() != name:
            raise ServiceUnavailableError(f"The blob {name} has been changed. Restore it.")
        self._recent_names.append(name)
        return body

    async def put_named(self, name: str, body: bytes) -> None:
        await call_azure(_SERVICE, lambda: self._container.upload_blob(name, body, overwrite=True))

    async def get_named(self, name: str) -> bytes | None:
        async def download_blob() -> bytes:
            return await (await self._container.download_blob(name)).readall()

        try:
            return await call_azure(_SERVICE, download_blob)
        except EntityNotFoundError:
            return None
