"""Tests the route class that skips dependency resolution."""

import pytest
from fastapi import APIRouter, Depends

from tests.support.samples import make_standard_invoice
from web.api.authentication import authenticate_client
from web.common.routing import DirectRoute


def test_a_direct_route_rejects_a_dependency_that_it_would_skip():
    router = APIRouter(route_class=DirectRoute, dependencies=[Depends(authenticate_client)])

    with pytest.raises(TypeError, match="dependencies of /sales would not run"):
        router.add_api_route("/sales", lambda: None)


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_direct_route_refuses_another_method(harness):
    response = await harness.send_request("PUT", "/api/v1/invoices", make_standard_invoice())

    assert (response.status, harness.zatca.calls()) == (405, [])
