// The account that holds fiscalflow's data. The Functions host has a separate account, with full access.

param name string
param location string
param sku string

var tableNames = ['intake', 'records']
var bodiesName = 'bodies'

resource account 'Microsoft.Storage/storageAccounts@2023-05-01' = {
  name: name
  location: location
  kind: 'StorageV2'
  sku: { name: sku }
  properties: loadJsonContent('no-keys.json')

  resource tableService 'tableServices' = {
    name: 'default'

    resource tables 'tables' = [for table in tableNames: { name: table }]
  }

  resource blobService 'blobServices' = {
    name: 'default'
    properties: {
      deleteRetentionPolicy: { enabled: true, days: 30 }
      containerDeleteRetentionPolicy: { enabled: true, days: 30 }
    }

    resource bodies 'containers' = {
      name: bodiesName
    }
  }
}

output name string = account.name
output tables array = tableNames
output bodies string = bodiesName
output tablesUrl string = account.properties.primaryEndpoints.table
output blobsUrl string = account.properties.primaryEndpoints.blob
