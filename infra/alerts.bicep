// Alerts on the metrics that the app sends to Application Insights, on dead letters and on throttling.

@description('The name of the Application Insights component, the topic and the Cosmos DB account.')
param name string
param location string = resourceGroup().location

@description('Alert recipients. If empty, the owners of the subscription are notified.')
param emails array = []

resource insights 'Microsoft.Insights/components@2020-02-02' existing = {
  name: name
}

resource topic 'Microsoft.EventGrid/topics@2022-06-15' existing = {
  name: name
}

resource cosmos 'Microsoft.DocumentDB/databaseAccounts@2024-05-15' existing = {
  name: name
}

// Each query returns a row while its alert is active. Gauge values of 0 are not sent.
var rules = {
  DiscoveryStalled: {
    severity: 1
    description: 'Discovery is not running, or no telemetry arrives.'
    where: 'name == "fiscalflow_discovery_sweeps_total" | summarize sweeps = sum(valueSum) | where sweeps == 0'
  }
  DocumentsInDoubt: {
    severity: 1
    description: 'Ask the authority whether it has them, and record the answer.'
    where: 'name == "fiscalflow_documents" and tostring(customDimensions.state) == "in_doubt"'
  }
  DocumentsNearDeadline: {
    severity: 1
    description: 'Open documents are due within four hours. See /console/attention.'
    where: 'name == "fiscalflow_documents_near_deadline"'
  }
  DocumentsStuck: {
    severity: 2
    description: 'Documents have failed or were rejected. See /console/attention.'
    where: 'name == "fiscalflow_documents" and tostring(customDimensions.state) in ("failed", "rejected")'
  }
  AuthorityFailing: {
    severity: 1
    description: 'An authority is down or refuses the account. /console shows which.'
    where: 'name == "fiscalflow_outage_age_seconds" and tostring(customDimensions["kind"]) != "webhook" and valueSum > 900'
  }
  CertificateExpiring: {
    severity: 2
    description: 'A unit\'s certificate has under 30 days left. Renew it.'
    where: 'name == "fiscalflow_certificate_days_left" and valueSum < 30'
  }
  ShopsInTrouble: {
    severity: 2
    description: 'Shops are silent or unhealthy. See /console/shops.'
    where: 'name == "fiscalflow_shops" and tostring(customDimensions.condition) in ("silent", "unhealthy")'
  }
  ReceiptsNotArriving: {
    severity: 1
    description: 'Receipts are dead-lettered or missing. See /console/shops.'
    where: 'name in ("fiscalflow_shop_dead_letters", "fiscalflow_shop_missing_receipts")'
  }
  ServerErrors: {
    severity: 1
    description: 'The API is returning errors. Read the traces and exceptions.'
    where: 'name == "fiscalflow_http_responses_total" and tostring(customDimensions.status) == "5xx" | summarize errors = sum(valueSum) | where errors > 20'
  }
}

resource group 'Microsoft.Insights/actionGroups@2023-01-01' = {
  name: name
  location: 'global'
  properties: {
    groupShortName: 'fiscalflow'
    enabled: true
    emailReceivers: [for (email, index) in emails: { name: 'email-${index}', emailAddress: email }]
    #disable-next-line use-resource-id-functions // This takes only the role's GUID.
    armRoleReceivers: empty(emails) ? [{ name: 'owners', roleId: loadJsonContent('modules/roles.json').Owner }] : []
  }
}

resource onMetrics 'Microsoft.Insights/scheduledQueryRules@2022-06-15' = [
  for rule in items(rules): {
    name: '${name}-${rule.key}'
    location: location
    properties: {
      description: rule.value.description
      severity: rule.value.severity
      enabled: true
      scopes: [insights.id]
      evaluationFrequency: 'PT5M'
      windowSize: 'PT15M'
      autoMitigate: true
      // A new component has no table to check the query against.
      skipQueryValidation: true
      criteria: {
        allOf: [
          {
            query: 'customMetrics | where ${rule.value.where}'
            timeAggregation: 'Count'
            operator: 'GreaterThan'
            threshold: 0
          }
        ]
      }
      actions: { actionGroups: [group.id] }
    }
  }
]

resource onDeadLetters 'Microsoft.Insights/metricAlerts@2018-03-01' = {
  name: '${name}-NotificationsDeadLettered'
  location: 'global'
  properties: {
    description: 'Event Grid has dead-lettered notifications. Their documents still finish, through discovery.'
    severity: 3
    enabled: true
    scopes: [topic.id]
    evaluationFrequency: 'PT5M'
    windowSize: 'PT15M'
    criteria: {
      'odata.type': 'Microsoft.Azure.Monitor.SingleResourceMultipleMetricCriteria'
      allOf: [
        {
          criterionType: 'StaticThresholdCriterion'
          name: 'dead-lettered'
          metricName: 'DeadLetteredCount'
          timeAggregation: 'Total'
          operator: 'GreaterThan'
          threshold: 0
        }
      ]
    }
    actions: [{ actionGroupId: group.id }]
  }
}

resource onThrottling 'Microsoft.Insights/metricAlerts@2018-03-01' = {
  name: '${name}-CosmosThrottled'
  location: 'global'
  properties: {
    description: 'Cosmos DB is throttling requests. Documents are delayed, not lost. Raise cosmosMaxThroughput.'
    severity: 2
    enabled: true
    scopes: [cosmos.id]
    evaluationFrequency: 'PT5M'
    windowSize: 'PT15M'
    criteria: {
      'odata.type': 'Microsoft.Azure.Monitor.SingleResourceMultipleMetricCriteria'
      allOf: [
        {
          criterionType: 'StaticThresholdCriterion'
          name: 'throttled'
          metricName: 'TotalRequests'
          dimensions: [{ name: 'StatusCode', operator: 'Include', values: ['429'] }]
          timeAggregation: 'Count'
          operator: 'GreaterThan'
          threshold: 100
        }
      ]
    }
    actions: [{ actionGroupId: group.id }]
  }
}
