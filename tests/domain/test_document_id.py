"""Stored documents depend on the mapping from an identity to its ID."""

import hashlib
import json
from uuid import UUID

from hypothesis import example, given, settings
from hypothesis import strategies as st

from domain.workflow.document import derive_document_id


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text(), min_size=1, max_size=6))
@example(['"\\/\x7f\n', "فاتورة 😀", "\ud800"])
def test_an_id_is_the_uuid_that_release_0_1_0_derives(identity):
    digest = hashlib.sha256(json.dumps(identity).encode()).digest()
    assert derive_document_id(*identity) == str(UUID(bytes=digest[:16], version=5))
