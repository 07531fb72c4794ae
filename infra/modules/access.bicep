// Data roles for the app or an operator. Each role covers one table, container or secret.

param principalId string
param isApp bool

@description('The resource names from main.bicep.')
param resources object

var roles = toObject(
  items(loadJsonContent('roles.json')),
  role => role.key,
  role => subscriptionResourceId('Microsoft.Authorization/roleDefinitions', role.value)
)

// principalType avoids a lookup in the directory, which may not list a new identity yet.
var principal = isApp ? { principalId: principalId, principalType: 'ServicePrincipal' } : { principalId: principalId }

#disable-next-line BCP081 // Bicep 0.29 has no types for this API version.
resource masterKey 'Microsoft.KeyVault/vaults/secrets@2026-02-01' existing = {
  name: '${resources.vault}/master-key'
}

resource topic 'Microsoft.EventGrid/topics@2022-06-15' existing = {
  name: resources.topic
}

resource table 'Microsoft.Storage/storageAccounts/tableServices/tables@2023-05-01' existing = [
  for tableName in resources.tables: { name: '${resources.storage}/default/${tableName}' }
]

resource container 'Microsoft.Storage/storageAccounts/blobServices/containers@2023-05-01' existing = {
  name: '${resources.storage}/default/${resources.bodies}'
}

resource readsMasterKey 'Microsoft.Authorization/roleAssignments@2022-04-01' = {
  name: guid(masterKey.id, principalId)
  scope: masterKey
  properties: union(principal, { roleDefinitionId: roles['Key Vault Secrets User'] })
}

resource publishes 'Microsoft.Authorization/roleAssignments@2022-04-01' = {
  name: guid(topic.id, principalId)
  scope: topic
  properties: union(principal, { roleDefinitionId: roles['EventGrid Data Sender'] })
}

resource usesTables 'Microsoft.Authorization/roleAssignments@2022-04-01' = [
  for (tableName, index) in resources.tables: {
    name: guid(table[index].id, principalId)
    scope: table[index]
    properties: union(principal, { roleDefinitionId: roles['Storage Table Data Contributor'] })
  }
]

resource usesBodies 'Microsoft.Authorization/roleAssignments@2022-04-01' = {
  name: guid(container.id, principalId)
  scope: container
  properties: union(principal, { roleDefinitionId: roles['Storage Blob Data Contributor'] })
}

@batchSize(1)
resource usesCosmos 'Microsoft.DocumentDB/databaseAccounts/sqlRoleAssignments@2024-05-15' = [
  for grant in resources.cosmosGrants: {
    name: '${resources.cosmos}/${guid(grant.role, grant.scope, principalId)}'
    properties: { principalId: principalId, roleDefinitionId: grant.role, scope: grant.scope }
  }
]
