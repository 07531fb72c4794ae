// Cosmos DB, with one write region, and the roles that its users get.

param name string
param location string
param isZoneRedundant bool

@description('The autoscale maximum of each container, or 0 for serverless.')
param maxThroughput int

@description('Whether `name` is an account that a restore has created. Its properties are left as they are.')
param isRestored bool = false

// Each container with the fields that are queried. Every indexed path adds to the cost of a write.
var indexed = {
  streams: ['pk']
  chains: ['pk', 'counter']
  projections: [
    'pk'
    'format'
    'kind'
    'status'
    'number'
    'position'
    'keys/state'
    'keys/place'
    'keys/tally'
    'keys/hour'
    'keys/fared'
    'keys/open_since'
    'keys/open_due'
    'keys/stuck_due'
    'keys/outage'
    'keys/backdated'
    'keys/terms/[]'
  ]
}
// The composite indexes: a query's equality filters, then its sort key.
var ascendingOrders = {
  streams: []
  chains: []
  projections: [
    ['pk', 'id']
    ['pk', 'kind', 'position']
    ['pk', 'kind', 'keys/tally']
    ['pk', 'kind', 'keys/open_since']
    ['pk', 'kind', 'keys/open_due']
    ['pk', 'kind', 'keys/stuck_due']
    ['pk', 'kind', 'keys/outage']
    ['pk', 'kind', 'keys/backdated']
  ]
}
var descendingOrders = {
  streams: []
  chains: []
  projections: [
    ['pk', 'kind', 'position']
    ['pk', 'kind', 'number', 'position']
    ['pk', 'kind', 'keys/state', 'position']
    ['pk', 'kind', 'keys/place', 'position']
    ['pk', 'kind', 'status', 'position']
  ]
}
var actions = 'Microsoft.DocumentDB/databaseAccounts'

resource newAccount 'Microsoft.DocumentDB/databaseAccounts@2024-05-15' = if (!isRestored) {
  name: name
  location: location
  kind: 'GlobalDocumentDB'
  properties: {
    databaseAccountOfferType: 'Standard'
    capabilities: maxThroughput == 0 ? [{ name: 'EnableServerless' }] : []
    locations: [{ locationName: location, failoverPriority: 0, isZoneRedundant: isZoneRedundant }]
    // Two regions could each accept the same version or ICV.
    enableMultipleWriteLocations: false
    consistencyPolicy: { defaultConsistencyLevel: 'Session' }
    backupPolicy: { type: 'Continuous', continuousModeProperties: { tier: 'Continuous7Days' } }
    disableLocalAuth: true
    minimalTlsVersion: 'Tls12'
  }
}

resource account 'Microsoft.DocumentDB/databaseAccounts@2024-05-15' existing = {
  name: name
}

resource database 'Microsoft.DocumentDB/databaseAccounts/sqlDatabases@2024-05-15' = {
  parent: account
  name: 'fiscalflow'
  dependsOn: [newAccount]
  properties: { resource: { id: 'fiscalflow' } }
}

resource containers 'Microsoft.DocumentDB/databaseAccounts/sqlDatabases/containers@2024-05-15' = [
  for container in items(indexed): {
    parent: database
    name: container.key
    properties: {
      options: maxThroughput == 0 ? {} : { autoscaleSettings: { maxThroughput: maxThroughput } }
      resource: {
        id: container.key
        partitionKey: { paths: ['/pk'], kind: 'Hash', version: 2 }
        indexingPolicy: {
          indexingMode: 'consistent'
          automatic: true
          includedPaths: map(container.value, field => { path: '/${field}/?' })
          excludedPaths: [{ path: '/*' }]
          compositeIndexes: concat(
            map(ascendingOrders[container.key], fields => map(fields, field => { path: '/${field}', order: 'ascending' })),
            map(descendingOrders[container.key], fields => map(fields, field => { path: '/${field}', order: 'descending' }))
          )
        }
      }
    }
  }
]

// No role can change or delete a commit or a chain entry.
resource appender 'Microsoft.DocumentDB/databaseAccounts/sqlRoleDefinitions@2024-05-15' = {
  parent: account
  name: guid(account.id, 'append')
  dependsOn: [containers]
  properties: {
    roleName: 'Read and append'
    type: 'CustomRole'
    assignableScopes: [account.id]
    permissions: [
      {
        dataActions: [
          '${actions}/readMetadata'
          '${actions}/sqlDatabases/containers/items/create'
          '${actions}/sqlDatabases/containers/items/read'
          '${actions}/sqlDatabases/containers/executeQuery'
          '${actions}/sqlDatabases/containers/readChangeFeed' // The SDK's queries need it.
        ]
      }
    ]
  }
}

resource rewriter 'Microsoft.DocumentDB/databaseAccounts/sqlRoleDefinitions@2024-05-15' = {
  parent: account
  name: guid(account.id, 'rewrite')
  dependsOn: [appender]
  properties: {
    roleName: 'Rewrite projections'
    type: 'CustomRole'
    assignableScopes: ['${account.id}/dbs/${database.name}/colls/projections']
    permissions: [{ dataActions: ['${actions}/sqlDatabases/containers/items/*'] }]
  }
}

output name string = account.name
output url string = account.properties.documentEndpoint
output database string = database.name
output grants array = [
  { role: appender.id, scope: account.id }
  { role: rewriter.id, scope: '${account.id}/dbs/${database.name}/colls/projections' }
]
