// Deployed last: Event Grid accepts a subscription only once its function responds.

param topicName string
param appName string
param deadLetterAccountId string

@description('The stored format of the deployed code. The next run of deploy.py reads it from the output.')
param formatVersion int

var eventTypes = {
  PrepareSubmission: [
    'workflow.request.discovered.v1'
    'workflow.request.revised.v1'
    'workflow.input.received.v1'
    'workflow.chain.pinned.v1'
    'workflow.request.reset.v1'
  ]
  SubmitJob: [
    'workflow.submission.prepared.v1'
    'workflow.request.retried.v1'
    'workflow.doubt.resolved.v1'
  ]
  PollExternalJob: [
    'workflow.delivery.started.v1'
    'workflow.attempt.failed.v1'
    'workflow.job.submitted.v1'
    'workflow.job.pollrequested.v1'
  ]
  CompleteRequest: [
    'workflow.job.terminal.v1'
    'workflow.rejection.dismissed.v1'
  ]
}

resource topic 'Microsoft.EventGrid/topics@2022-06-15' existing = {
  name: topicName
}

resource subscriptions 'Microsoft.EventGrid/topics/eventSubscriptions@2022-06-15' = [
  for step in items(eventTypes): {
    parent: topic
    name: step.key
    properties: {
      eventDeliverySchema: 'CloudEventSchemaV1_0'
      filter: { includedEventTypes: step.value }
      destination: {
        endpointType: 'AzureFunction'
        properties: { resourceId: resourceId('Microsoft.Web/sites/functions', appName, step.key), maxEventsPerBatch: 1 }
      }
      // Discovery recovers the document long before this expires, so a dead letter only raises an alert.
      retryPolicy: { maxDeliveryAttempts: 5, eventTimeToLiveInMinutes: 30 }
      deadLetterWithResourceIdentity: {
        identity: { type: 'SystemAssigned' }
        deadLetterDestination: {
          endpointType: 'StorageBlob'
          properties: { resourceId: deadLetterAccountId, blobContainerName: 'dead-letters' }
        }
      }
    }
  }
]

output formatVersion int = formatVersion
