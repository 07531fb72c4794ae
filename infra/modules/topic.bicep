// The topic, and a dedicated dead-letter account, because its identity needs an account-wide role.

param name string
param deadLetterAccountName string
param location string

var writer = loadJsonContent('roles.json')['Storage Blob Data Contributor']

resource topic 'Microsoft.EventGrid/topics@2022-06-15' = {
  name: name
  location: location
  identity: { type: 'SystemAssigned' }
  properties: { inputSchema: 'CloudEventSchemaV1_0', disableLocalAuth: true }
}

resource account 'Microsoft.Storage/storageAccounts@2023-05-01' = {
  name: deadLetterAccountName
  location: location
  kind: 'StorageV2'
  sku: { name: 'Standard_LRS' }
  properties: loadJsonContent('no-keys.json')

  resource blobService 'blobServices' = {
    name: 'default'

    resource deadLetters 'containers' = {
      name: 'dead-letters'
    }
  }

  // A dead letter needs no replay, so it is kept only for diagnosis.
  resource expiry 'managementPolicies' = {
    name: 'default'
    properties: {
      policy: {
        rules: [
          {
            name: 'expireDeadLetters'
            type: 'Lifecycle'
            enabled: true
            definition: {
              filters: { blobTypes: ['blockBlob', 'appendBlob'] }
              actions: { baseBlob: { delete: { daysAfterModificationGreaterThan: 30 } } }
            }
          }
        ]
      }
    }
  }
}

resource writesDeadLetters 'Microsoft.Authorization/roleAssignments@2022-04-01' = {
  name: guid(account.id, topic.id, writer)
  scope: account
  properties: {
    principalId: topic.identity.principalId
    principalType: 'ServicePrincipal'
    roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', writer)
  }
}

output name string = topic.name
output url string = topic.properties.endpoint
output deadLetterAccountId string = account.id
