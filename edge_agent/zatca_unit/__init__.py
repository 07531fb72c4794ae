"""The edge unit: an agent that signs Saudi simplified invoices offline, on a hash chain of its own.

Other agents import neither this package nor the XML and signing libraries.

`onboarding` obtains the certificate and writes the `identity` to a `state_file`, which `startup` reads.
An invoice then passes through:

1. `routes`, which serve the cloud's invoice API to the POS.
2. `signing`, which checks and signs it with `domain.zatca.preparation`. `repeats` recognises a resend
   that no longer validates.
3. `edge_agent.storage.invoice_chain`, which stores it with its ICV and queues it for the sync worker.
4. In the cloud, `services.edge_units`, which stores the upload as `domain.zatca.edge_invoice` describes.
5. `adapters.zatca.edge_unit_route`, which verifies the XML and reports it to ZATCA.
6. `projections.kinds.reporting_status`, which the unit polls. `health` alerts if the report is late.

The messages between the two sides are in `domain.zatca.unit_protocol`.
"""
