"""Tests of the First OFD simulator."""

import json

import pytest

from simulators.ofd import API_KEY
from simulators.wire import Request

REGISTER_QUERY = {"kkmRegId": "0000000001012345", "fsFactoryNumber": "9999078900000001"}
SIGNED_RECEIPT = {
    "inn": "1234567894",
    "rn_kkt": REGISTER_QUERY["kkmRegId"],
    "fn_number": REGISTER_QUERY["fsFactoryNumber"],
    "fiscal_doc_number": 411,
    "fiscal_sign": "2840555946",
    "shift_number": 1,
    "receipt_number": 9,
    "fiscal_datetime": "2026-03-01T11:59:00",
    "operation": 1,
    "total": "240.10",
}


def post_json(authorities, path, content):
    headers = {"content-type": "application/json"}
    return authorities.handle(Request("POST", path, headers, json.dumps(content).encode()))


@pytest.fixture
def query_documents(authorities):
    issued_token = post_json(authorities, "/ofd/api/auth", {"apiKey": API_KEY}).json()["token"]

    def send_query(inn="1234567894", token=issued_token, **query):
        path = f"/ofd/api/rent/v2/organisations/{inn}/documents"
        return authorities.handle(
            Request("GET", path, {"authorization": token}, query=REGISTER_QUERY | query)
        )

    return send_query


def get_document_numbers(response):
    return [document["fiscalDocumentNumber"] for document in response.json()["documents"]]


def test_a_receipt_delivered_twice_is_listed_once(authorities, query_documents):
    assert get_document_numbers(query_documents(shiftNum="1")) == []
    assert post_json(authorities, "/control/ofd/documents", SIGNED_RECEIPT).status == 200
    authorities.ofd.receive(SIGNED_RECEIPT | {"fiscal_sign": 2840555946, "total": 240.1})
    assert len(authorities.ofd.ledger()) == 1
    assert query_documents(shiftNum="1").json()["documents"] == [
        {
            "transactionDate": "2026-03-01T11:59:00",
            "transactionType": "Кассовый чек",
            "insertedAt": "2026-03-01T09:00:00.000Z",
            "kkmRegId": "0000000001012345",
            "fiscalDriveNumber": "9999078900000001",
            "fiscalDocumentNumber": 411,
            "fiscalSign": "2840555946",
            "shiftNum": 1,
            "ticket": {"requestNumber": 9, "operationType": 1, "totalSum": 240.1},
            "fnsFlcStatus": "OK",
        }
    ]


def test_documents_are_filtered_by_register_shift_dates_and_type_newest_first(authorities, query_documents):
    authorities.ofd.receive(SIGNED_RECEIPT)
    authorities.ofd.receive(SIGNED_RECEIPT | {"fiscal_doc_number": 412, "type": "RECEIPT_CORRECTION"})
    later_fields = {"fiscal_doc_number": 1000, "shift_number": 10, "fiscal_datetime": "2026-03-09T08:00:00"}
    authorities.ofd.receive(SIGNED_RECEIPT | later_fields)
    assert get_document_numbers(query_documents(shiftNum="1")) == [412, 411]
    assert get_document_numbers(
        query_documents("1234567894.770101001", shiftNum="1", transactionTypes="TICKET")
    ) == [411]
    assert get_document_numbers(
        query_documents(fromDate="2026-03-01T11:59:00", toDate="2026-03-09T08:00:00")
    ) == [1000, 412, 411]
    assert (
        get_document_numbers(query_documents(fromDate="2026-03-01T11:59:01", toDate="2026-03-09T07:59:59"))
        == []
    )
    assert get_document_numbers(query_documents("123654789507", shiftNum="1")) == []
    assert get_document_numbers(query_documents(shiftNum="1", kkmRegId="0" * 16)) == []
    assert get_document_numbers(query_documents(shiftNum="1", fsFactoryNumber="0" * 16)) == []


@pytest.mark.parametrize(
    ("query", "expected_text"),
    [
        ({}, "shiftNum"),
        ({"shiftNum": "x"}, "shiftNum"),
        ({"shiftNum": "1", "kkmRegId": "12"}, "kkmRegId"),
        ({"shiftNum": "1", "transactionTypes": "SALE"}, "transactionTypes"),
        ({"fromDate": "2026-03-01", "toDate": "2026-03-02"}, "fromDate"),
        ({"fromDate": "2026-01-01T00:00:00", "toDate": "2026-01-31T00:00:01"}, "30 days"),
    ],
)
def test_a_bad_query_is_400(query_documents, query, expected_text):
    response = query_documents(**query)
    assert response.status == 400
    assert expected_text in response.json()["message"]


def test_key_and_token_are_checked(authorities, query_documents):
    assert post_json(authorities, "/ofd/api/auth", {"apiKey": "other"}).status == 401
    token = post_json(authorities, "/ofd/api/auth", {"apiKey": API_KEY}).json()["token"]
    assert query_documents(token=f"Bearer {token}", shiftNum="1").status == 401
    authorities.clock.advance(86_400)
    assert query_documents(shiftNum="1").status == 401


@pytest.mark.parametrize(
    "overrides",
    [{"total": "1.005"}, {"total": "1.00"}, {"fiscal_datetime": "2026-03-01T11:59:00Z"}, {"sum": 1}],
)
def test_a_malformed_or_conflicting_delivery_names_its_field(authorities, overrides):
    authorities.ofd.receive(SIGNED_RECEIPT)
    response = post_json(authorities, "/control/ofd/documents", SIGNED_RECEIPT | overrides)
    assert response.status == 422
    assert response.json()["detail"].startswith(next(iter(overrides)))


def test_faults_hide_documents_or_change_their_fns_status(authorities, query_documents):
    authorities.ofd.receive(SIGNED_RECEIPT)
    for fault in ({"kind": "down"}, {"kind": "not_arrived"}, {"kind": "fns_status", "code": "ERROR"}):
        assert post_json(authorities, "/control/ofd/faults", fault).status == 200
    assert query_documents(shiftNum="1").status == 503
    assert get_document_numbers(query_documents(shiftNum="1")) == []
    assert [query_documents(shiftNum="1").json()["documents"][0]["fnsFlcStatus"] for _ in range(2)] == [
        "ERROR",
        "OK",
    ]
    assert [call["fault"] for call in authorities.ofd.calls()[1:]] == [
        "down",
        "not_arrived",
        "fns_status",
        None,
    ]
    with pytest.raises(ValueError, match="WAITING"):
        authorities.ofd.inject("fns_status")
