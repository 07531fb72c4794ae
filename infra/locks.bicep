// Delete locks on the data. Deployed last, because a lock also prevents the removal of a role assignment.

@description('The resource names from main.bicep.')
param resources object

var lockName = 'fiscalflow-data'
var lockProperties = { level: 'CanNotDelete', notes: 'Holds fiscal documents, or the key to their secrets.' }

resource storage 'Microsoft.Storage/storageAccounts@2023-05-01' existing = {
  name: resources.storage
}

resource cosmos 'Microsoft.DocumentDB/databaseAccounts@2024-05-15' existing = {
  name: resources.cosmos
}

#disable-next-line BCP081 // Bicep 0.29 has no types for this API version.
resource vault 'Microsoft.KeyVault/vaults@2026-02-01' existing = {
  name: resources.vault
}

resource storageLock 'Microsoft.Authorization/locks@2020-05-01' = {
  name: lockName
  scope: storage
  properties: lockProperties
}

resource cosmosLock 'Microsoft.Authorization/locks@2020-05-01' = {
  name: lockName
  scope: cosmos
  properties: lockProperties
}

resource vaultLock 'Microsoft.Authorization/locks@2020-05-01' = {
  name: lockName
  scope: vault
  properties: lockProperties
}
