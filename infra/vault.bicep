// Deployed first, so that deploy.py can see whether the master key exists before anything needs it.

param location string = resourceGroup().location

@description('A deleted vault keeps its name for 90 days, so a new group of the same name must recover it.')
@allowed(['default', 'recover'])
param createMode string = 'default'

#disable-next-line BCP081 // Bicep 0.29 has no types for this API version.
resource vault 'Microsoft.KeyVault/vaults@2026-02-01' = {
  name: 'ff-${uniqueString(resourceGroup().id)}'
  location: location
  properties: {
    createMode: createMode
    tenantId: subscription().tenantId
    sku: { family: 'A', name: 'standard' }
    enableRbacAuthorization: true
    // Without the master key no unit can sign, so it must not be purged.
    enablePurgeProtection: true
    softDeleteRetentionInDays: 90
  }
}

output id string = vault.id
output name string = vault.name
