// Deployed only for the first key, or with a new key before the old ones, which still decrypt stored secrets.

param vaultName string

@secure()
param masterKey string

#disable-next-line BCP081 // Bicep 0.29 has no types for this API version.
resource secret 'Microsoft.KeyVault/vaults/secrets@2026-02-01' = {
  name: '${vaultName}/master-key'
  properties: { value: masterKey, contentType: 'Fernet key' }
}
