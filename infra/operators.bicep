// Deployed as a stack, so that an operator removed from the list loses the roles. It must contain only roles.

param operators array
param resources object

// One at a time, because Cosmos DB refuses a change of roles while another is in progress.
@batchSize(1)
module access 'modules/access.bicep' = [
  for operator in operators: {
    name: 'fiscalflow-access-${operator}'
    params: { principalId: operator, isApp: false, resources: resources }
  }
]
