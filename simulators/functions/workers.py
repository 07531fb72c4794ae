"""Loads and invokes a function app, either directly or through Microsoft's worker library."""

import importlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http.cookies import SimpleCookie
from pathlib import Path
from types import SimpleNamespace as Message
from typing import Any, Protocol
from uuid import uuid4

import azure.functions as func
from azure.functions.meta import Datum


@dataclass(frozen=True)
class FunctionRequest:
    method: str
    url: str
    headers: Mapping[str, str]
    query: Mapping[str, str]
    body: bytes


@dataclass(frozen=True)
class Cookie:
    """A Set-Cookie header, which the worker parses and the host serializes again."""

    name: str
    value: str
    path: str
    max_age: int | None


@dataclass(frozen=True)
class FunctionResponse:
    status: int
    headers: Mapping[str, str]
    body: bytes
    cookies: Sequence[Cookie]


class FunctionInvocationError(Exception):
    pass


Trigger = dict[str, Any]


class FunctionWorker(Protocol):
    async def index_functions(self, directory: Path) -> dict[str, Trigger]:
        """Return the trigger binding of each function in `directory`, by function name."""

    async def invoke_function(
        self, name: str, argument_name: str, value: str | FunctionRequest
    ) -> FunctionResponse | None:
        """Invoke the function `name` with `value`, which is JSON text for every trigger except HTTP.

        Raise FunctionInvocationError if the function raises.
        """


def _find_trigger(raw_bindings: list[str]) -> Trigger:
    bindings: list[Trigger] = [json.loads(raw) for raw in raw_bindings]
    return next(binding for binding in bindings if binding["type"].endswith("Trigger"))


class DirectWorker:
    """Invokes functions directly. Requires only azure-functions, whose converters build the arguments."""

    async def index_functions(self, directory: Path) -> dict[str, Trigger]:
        self._app = importlib.import_module("function_app").app
        self._functions = {function.get_function_name(): function for function in self._app.get_functions()}
        return {
            name: _find_trigger(function.get_raw_bindings()) for name, function in self._functions.items()
        }

    async def invoke_function(
        self, name: str, argument_name: str, value: str | FunctionRequest
    ) -> FunctionResponse | None:
        function = self._functions[name]
        user_function = function.get_user_function()
        try:
            if isinstance(value, str):
                converter = func.get_binding_registry().get(function.get_trigger().type)  # type: ignore[no-untyped-call]
                await user_function(
                    **{argument_name: converter.decode(Datum(value, "json"), trigger_metadata={})}
                )
                return None
            request = func.HttpRequest(
                value.method, value.url, headers=value.headers, params=value.query, body=value.body
            )
            response = await user_function(**{argument_name: request}, context=None)
        except Exception as error:
            raise FunctionInvocationError(f"{type(error).__name__}: {error}") from error
        cookies = [
            Cookie(name, morsel.value, morsel["path"], int(morsel["max-age"]) if morsel["max-age"] else None)
            for name, morsel in SimpleCookie(response.headers.pop("Set-Cookie", "")).items()
        ]
        return FunctionResponse(response.status_code, dict(response.headers), response.get_body(), cookies)


class _OneOf(Message):
    """A protobuf message with one field of a oneof set."""

    def WhichOneof(self, oneof_name: str) -> str:
        return next(iter(vars(self)))


class _Protos:
    """Replaces the protobuf message module, which is distributed only with the real host."""

    class StatusResult(Message):
        Success, Failure = "success", "failure"

    class BindingInfo(Message):
        undefined, out, inout = 0, 1, 2

    class RpcHttpCookie(Message):
        SameSite = Message(**{name: name for name in ("None", "Lax", "Strict", "ExplicitNone")})

    def __getattr__(self, name: str) -> type[Message]:
        return Message


class MicrosoftWorker:
    """Invokes functions through the internal interface of the library that runs the app on Azure."""

    def __init__(self) -> None:
        self._library = importlib.import_module("azure_functions_runtime")

    async def _send_request(self, kind: str, **fields: object) -> Any:
        request = Message(request=Message(**{kind: Message(**fields)}), properties={"protos": _Protos()})
        response = await getattr(self._library, kind)(request)
        if response.result.status != _Protos.StatusResult.Success:
            raise FunctionInvocationError(response.result.exception.message)
        return response

    async def index_functions(self, directory: Path) -> dict[str, Trigger]:
        await self._send_request(
            "worker_init_request", capabilities={}, function_app_directory=str(directory)
        )
        self._library.start_threadpool_executor()
        functions = (await self._send_request("functions_metadata_request")).function_metadata_results
        self._function_ids = {metadata.name: metadata.function_id for metadata in functions}
        return {metadata.name: _find_trigger(metadata.raw_bindings) for metadata in functions}

    async def invoke_function(
        self, name: str, argument_name: str, value: str | FunctionRequest
    ) -> FunctionResponse | None:
        if isinstance(value, str):
            data = _OneOf(json=value)
        else:
            data = _OneOf(http=Message(**vars(value) | {"body": _OneOf(bytes=value.body), "params": {}}))
        response = await self._send_request(
            "invocation_request",
            invocation_id=str(uuid4()),
            function_id=self._function_ids[name],
            input_data=[_OneOf(data=data, name=argument_name)],
            trigger_metadata={},
            trace_context=Message(trace_parent="", trace_state="", attributes={}),
            retry_context=Message(retry_count=0, max_retry_count=0, exception=None),
        )
        if isinstance(value, str):
            return None
        http = response.return_value.http
        cookies = [
            Cookie(cookie.name, cookie.value, cookie.path.value, cookie.max_age and int(cookie.max_age.value))
            for cookie in http.cookies or ()
        ]
        return FunctionResponse(int(http.status_code), http.headers, http.body.bytes, cookies)
