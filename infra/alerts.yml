# Prometheus rules for a host and for the edge agents. docs/OPERATIONS.md shows how to scrape both.
groups:
  - name: fiscalflow
    rules:
      - alert: FiscalflowDown
        expr: up{job="fiscalflow"} == 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} does not respond, or cannot read its store."
      - alert: DiscoveryStalled
        expr: increase(fiscalflow_discovery_sweeps_total[5m]) == 0
        for: 2m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} is not running discovery. Read its log."
      - alert: DocumentsInDoubt
        expr: fiscalflow_documents{state="in_doubt"} > 0
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.tenant }}: {{ $value }} in doubt. Ask the authority, and record the answer."
      - alert: DocumentsNearDeadline
        expr: fiscalflow_documents_near_deadline > 0
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.tenant }}: {{ $value }} open and due within four hours. See /console/attention."
      - alert: DocumentsStuck
        expr: fiscalflow_documents{state=~"failed|rejected"} > 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.tenant }}: {{ $value }} {{ $labels.state }}. See /console/attention."
      - alert: AuthorityFailing
        expr: fiscalflow_outage_age_seconds{kind!="webhook"} > 900
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.tenant }}: the authority is down or refuses the account. /console shows which."
      - alert: CertificateExpiring
        expr: fiscalflow_certificate_days_left < 30
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.tenant }}: a unit's certificate has under 30 days left. Renew it."
      - alert: ShopsInTrouble
        expr: fiscalflow_shops{condition=~"silent|unhealthy"} > 0
        for: 30m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.tenant }}: {{ $value }} shops are {{ $labels.condition }}. See /console/shops."
      - alert: ReceiptsNotArriving
        expr: fiscalflow_shop_dead_letters + fiscalflow_shop_missing_receipts > 0
        for: 15m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.tenant }}: receipts are dead-lettered or missing. See /console/shops."
      - alert: ServerErrors
        expr: increase(fiscalflow_http_responses_total{status="5xx"}[5m]) > 10
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} is returning errors. Read its log."
      - alert: DiskFilling
        expr: fiscalflow_disk_free_bytes < 5e9
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} has under 5 GB free. On a full disk it refuses new documents."

  # An agent repeats its agent-wide metrics for each pos_id, hence `max by`.
  - name: fiscalflow-edge
    rules:
      - alert: EdgeDown
        expr: up{job="fiscalflow-edge"} == 0
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} does not respond. If the agent is down, no POS can sell."
      - alert: EdgeRegisterDown
        expr: max by (instance) (kkt_register_up) == 0
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "The register at {{ $labels.instance }} does not respond. Sales are kept, but not signed."
      - alert: EdgeSalesUnsigned
        expr: min_over_time(kkt_unsigned_sales[10m]) > 0 or kkt_refused_sales > 0
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "Sales at {{ $labels.instance }} have no fiscal receipt. Its /v1/health shows why."
      - alert: EdgeDeadLetters
        expr: kkt_dlq_size > 0
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} has dead-lettered {{ $value }} receipts."
      - alert: EdgeOffline
        expr: max by (instance) (kkt_oldest_unsent_age_seconds) > 3600
        labels: { severity: ticket }
        annotations:
          summary: "Receipts at {{ $labels.instance }} have waited over an hour for the cloud."
      - alert: EdgeAlert
        expr: max by (instance) (kkt_active_alerts) > 0
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} has a P2 alert. Its /v1/health shows which."
      - alert: EdgeOfdBacklog
        expr: max by (instance) (kkt_ofd_oldest_unsent_age_seconds) > 5 * 86400
        labels: { severity: page }
        annotations:
          summary: "The register at {{ $labels.instance }} has not reached its OFD for 5 days. At 30 it locks."
      - alert: EdgeFiscalDriveExpiring
        expr: max by (instance) (kkt_fiscal_drive_days_left) < 30
        labels: { severity: ticket }
        annotations:
          summary: "The fiscal drive at {{ $labels.instance }} has {{ $value }} days left."
      - alert: TillReportingLimit
        expr: min by (instance) (zatca_reporting_seconds_left) < 18 * 3600
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "An invoice at {{ $labels.instance }} has under 18 of its 24 hours left to reach ZATCA."
      - alert: EdgeDiskFilling
        expr: max by (instance) (kkt_disk_free_bytes) < 1e9
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} has under 1 GB free. On a full disk it refuses sales."
