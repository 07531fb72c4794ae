"""HTTP client for the cloud's edge API."""

from datetime import datetime
from typing import Any
from urllib.parse import urlencode
from uuid import UUID

import msgspec
from msgspec import Raw
from msgspec.structs import asdict

from adapters.transport import HttpResponse, Transport, TransportError
from domain.device_history import (
    HISTORY_PATH,
    MAX_HISTORY_DAYS,
    HistoryAppend,
    HistoryCursor,
    HistoryDownload,
)
from domain.edge_protocol import (
    HEARTBEAT_PATH,
    OWNER_PATH,
    UPLOAD_PATH,
    WRONG_OWNER_STATUS,
    BufferOwner,
    Heartbeat,
    HeartbeatResult,
    UploadBatch,
    UploadBatchResult,
)
from domain.zatca.unit_protocol import (
    UNIT_PATH,
    ChainHead,
    DeviceIdentity,
    UnitRegistration,
    UnitRegistrationResult,
)
from edge_agent.cloud_transport import CloudTransport

# A receipt that crashes or stalls the cloud causes one of these statuses, or a timeout.
_BATCH_FAILURE_STATUSES = (400, 409, 413, 422, 500, 502, 504)
# A proxy may block one receipt's content with any status. These two indicate overload instead.
_OVERLOAD_STATUSES = (429, 503)


class CloudError(Exception):
    def __init__(
        self, message: str, *, may_be_caused_by_batch: bool = False, may_count_as_attempt: bool = True
    ) -> None:
        super().__init__(message)
        self.may_be_caused_by_batch = may_be_caused_by_batch
        self.may_count_as_attempt = may_count_as_attempt
        """False for a response that the cloud did not generate, which is no evidence against a receipt."""


class CloudUnreachableError(CloudError):
    """The request was never sent."""


class RouteNotFoundError(CloudError):
    pass


class _ErrorBody(msgspec.Struct, forbid_unknown_fields=True):
    """The cloud's error body. Unknown fields are forbidden: a gateway's RFC 9457 body has `detail` too."""

    detail: str | list[Any]


class CloudClient:
    def __init__(
        self, transport: Transport | CloudTransport, url: str, api_key: str, timeout_seconds: float
    ) -> None:
        self._transport = transport
        self._url = url.rstrip("/")
        self._headers = {"X-API-Key": api_key, "Content-Type": "application/json"}
        self._timeout_seconds = timeout_seconds

    async def upload_batch(
        self,
        installation: UUID,
        owner: BufferOwner,
        receipts: list[Raw],
        history: HistoryAppend | None = None,
        sent_at: datetime | None = None,
    ) -> UploadBatchResult:
        batch_result = await self._post_message(
            UPLOAD_PATH, UploadBatch(installation, receipts, owner, history, sent_at), UploadBatchResult
        )
        if len(batch_result.results) != len(receipts):
            raise CloudError(
                f"The cloud returned {len(batch_result.results)} results for {len(receipts)} receipts."
            )
        return batch_result

    async def send_heartbeat(self, heartbeat: Heartbeat) -> HeartbeatResult:
        return await self._post_message(HEARTBEAT_PATH, heartbeat, HeartbeatResult)

    async def download_history(
        self, cursor: HistoryCursor, days: int, head: ChainHead | None
    ) -> HistoryDownload:
        query = asdict(cursor) | {"days": min(days, MAX_HISTORY_DAYS)} | (asdict(head) if head else {})
        return await self._send_request("GET", f"{HISTORY_PATH}?{urlencode(query)}", None, HistoryDownload)

    async def get_owner(self) -> BufferOwner:
        return await self._send_request("GET", OWNER_PATH, None, BufferOwner)

    async def get_device_identity(self) -> DeviceIdentity:
        return await self._send_request("GET", UNIT_PATH, None, DeviceIdentity)

    async def register_unit(self, registration: UnitRegistration) -> UnitRegistrationResult:
        return await self._post_message(UNIT_PATH, registration, UnitRegistrationResult)

    async def _post_message[T](self, path: str, message: object, response_type: type[T]) -> T:
        return await self._send_request("POST", path, msgspec.json.encode(message), response_type)

    async def _send_request[T](self, method: str, path: str, body: bytes | None, response_type: type[T]) -> T:
        try:
            response = await self._transport.send_request(
                method, self._url + path, self._headers, body, self._timeout_seconds
            )
        except TransportError as error:
            error_message = f"The cloud did not respond: {error}."
            error_type = CloudError if error.may_have_arrived else CloudUnreachableError
            raise error_type(error_message, may_be_caused_by_batch=error.may_have_arrived) from None
        if response.status == 200:
            return self._decode_response(response, response_type)
        error_body = self._decode_response(response, _ErrorBody)
        if response.status in (401, 403):
            raise CloudError(f"The cloud refuses this device's key (HTTP {response.status}). Get a new one.")
        if response.status == WRONG_OWNER_STATUS or (response.status == 409 and path == UNIT_PATH):
            raise CloudError(str(error_body.detail))
        if response.status == 404:
            raise RouteNotFoundError("The cloud returned HTTP 404. Set its URL without /api/v1.")
        message = f"The cloud returned HTTP {response.status}."
        raise CloudError(message, may_be_caused_by_batch=response.status in _BATCH_FAILURE_STATUSES)

    def _decode_response[T](self, response: HttpResponse, response_type: type[T]) -> T:
        try:
            return msgspec.json.decode(response.body, type=response_type)
        except ValueError, RecursionError:
            raise CloudError(
                f"The response (HTTP {response.status}) is not from the cloud. Check its URL and any proxy.",
                may_be_caused_by_batch=response.status not in _OVERLOAD_STATUSES,
                may_count_as_attempt=False,
            ) from None
