// Every resource except the vault, which is deployed first, and the subscriptions, which need the code.

@description('The Azure region.')
param location string = resourceGroup().location

@description('The vault that holds the master key.')
param vaultName string

@description('Object IDs of the users and groups that run operator commands. They get the same data roles as the app.')
param operators array = []

@description('More app settings, such as { FISCALFLOW_MAX_ATTEMPTS: \'12\' }.')
param settings object = {}

@description('When Discovery runs, in NCRONTAB form. A due retry or poll waits for the next run.')
param discoverySchedule string = '*/5 * * * * *'

@description('Requests and events that one instance serves concurrently. They are I/O-bound, so this far exceeds the default of 1.')
param httpConcurrency int = 64

@description('HTTP instances that are kept warm, and paid for when idle.')
param alwaysReady int = 0

@description('Where alerts are sent. With none, they go to the owners of the subscription.')
param alertEmails array = []

@description('The Python version of the app. Flex Consumption must offer it in the region.')
param pythonVersion string = '3.14'

@description('The most instances, of 2 GB each, in a scale group: 1 to 1000. Api and the four step functions share one group.')
@minValue(1)
@maxValue(1000)
param maxInstances int = 40

@description('The redundancy of the storage accounts. Use Standard_LRS in a region without zones.')
@allowed(['Standard_LRS', 'Standard_ZRS', 'Standard_GRS', 'Standard_GZRS'])
param storageSku string = 'Standard_ZRS'

@description('Whether Cosmos DB replicates across zones. It is fixed once the account exists.')
param cosmosZoneRedundant bool = endsWith(storageSku, 'ZRS')

@description('The autoscale maximum of each Cosmos DB container, in RU/s: a multiple of 1000, or 0 for serverless. For an existing serverless account, first change its capacity mode in the portal, which cannot be undone.')
@minValue(0)
param cosmosMaxThroughput int = 0

@description('A Cosmos DB account in this resource group that a restore has created. It replaces the original account.')
param restoredCosmosName string = ''

@description('Whether deploy.py puts delete locks on the data account, Cosmos DB and the vault.')
param deleteLocks bool = true

@description('A rolling update lets running sends finish. Use Recreate in a region that does not offer it.')
@allowed(['RollingUpdate', 'Recreate'])
param updateStrategy string = 'RollingUpdate'

@description('Set by deploy.py. An old instance cannot update a projection in a newer format, so none may keep running.')
param isFormatUpgrade bool = false

var suffix = uniqueString(resourceGroup().id)
var name = 'fiscalflow-${suffix}'

// A user-assigned identity, so that its roles exist before the app first starts.
resource identity 'Microsoft.ManagedIdentity/userAssignedIdentities@2023-01-31' = {
  name: name
  location: location
}

module topic 'modules/topic.bicep' = {
  name: 'fiscalflow-topic'
  params: { name: name, deadLetterAccountName: 'ffdead${suffix}', location: location }
}

module storage 'modules/storage.bicep' = {
  name: 'fiscalflow-storage'
  params: { name: 'ffdata${suffix}', location: location, sku: storageSku }
}

module cosmos 'modules/cosmos.bicep' = {
  name: 'fiscalflow-cosmos'
  params: {
    name: empty(restoredCosmosName) ? name : restoredCosmosName
    isRestored: !empty(restoredCosmosName)
    location: location
    isZoneRedundant: cosmosZoneRedundant
    maxThroughput: cosmosMaxThroughput
  }
}

var resources = {
  vault: vaultName
  topic: topic.outputs.name
  storage: storage.outputs.name
  tables: storage.outputs.tables
  bodies: storage.outputs.bodies
  cosmos: cosmos.outputs.name
  cosmosGrants: cosmos.outputs.grants
}

module access 'modules/access.bicep' = {
  name: 'fiscalflow-access'
  params: { principalId: identity.properties.principalId, isApp: true, resources: resources }
}

#disable-next-line BCP081 // Bicep 0.29 has no types for this API version.
resource masterKey 'Microsoft.KeyVault/vaults/secrets@2026-02-01' existing = {
  name: '${vaultName}/master-key'
}

module app 'modules/app.bicep' = {
  name: 'fiscalflow-app'
  dependsOn: [access]
  params: {
    name: name
    hostStorageName: 'ffhost${suffix}'
    location: location
    pythonVersion: pythonVersion
    storageSku: storageSku
    identityName: identity.name
    httpConcurrency: httpConcurrency
    alwaysReady: alwaysReady
    maxInstances: maxInstances
    updateStrategy: isFormatUpgrade ? 'Recreate' : updateStrategy
    moreSettings: settings
    settings: {
      FISCALFLOW_TABLES_URL: storage.outputs.tablesUrl
      FISCALFLOW_BLOBS_URL: storage.outputs.blobsUrl
      FISCALFLOW_COSMOS_URL: cosmos.outputs.url
      FISCALFLOW_COSMOS_DATABASE: cosmos.outputs.database
      FISCALFLOW_TOPIC_URL: topic.outputs.url
      // Pins the version. Only a deployment changes it, and then every instance gets the same keys.
      FISCALFLOW_MASTER_KEY: '@Microsoft.KeyVault(SecretUri=${masterKey.properties.secretUriWithVersion})'
      FISCALFLOW_DISCOVERY_SCHEDULE: discoverySchedule
    }
  }
}

module diagnostics 'modules/diagnostics.bicep' = {
  name: 'fiscalflow-diagnostics'
  params: { workspaceId: app.outputs.workspaceId, resources: resources }
}

module alerts 'alerts.bicep' = {
  name: 'fiscalflow-alerts'
  dependsOn: [app]
  params: { name: name, location: location, emails: alertEmails }
}

output operators array = operators
output deleteLocks bool = deleteLocks
output resources object = resources
output appId string = app.outputs.id
output appName string = name
output url string = app.outputs.url
output topicName string = topic.outputs.name
output deadLetterAccountId string = topic.outputs.deadLetterAccountId
