// Runs one emulator until standard input closes, so that a killed parent leaves no orphan process.
process.stdin.on("end", () => process.exit()).resume();

const [emulator] = process.argv.splice(2, 1);
if (emulator === "azurite") {
  require("azurite/dist/src/azurite.js");
} else {
  patchCosmosEmulator();
  const server = require("@vercel/cosmosdb-server").createHttpServer({ keepAlive: true });
  server.keepAliveTimeout = 0;
  server.listen(Number(process.argv[2]), "127.0.0.1", () => {
    console.log(`Cosmos service is successfully listening at http://127.0.0.1:${server.address().port}`);
  });
}

// Corrects two differences between the emulator and Cosmos DB.
function patchCosmosEmulator() {
  const loadHandler = (name) => require(`@vercel/cosmosdb-server/lib/handler/${name}`);
  const query = require("@zeit/cosmosdb-query").default;
  const readItem = (collection, id, header) => collection.document(id, JSON.parse(header)[0]).read();

  // The emulator returns 500 instead of 404 for a missing item.
  const readModule = loadHandler("read-document");
  const readDocument = readModule.default;
  readModule.default = (account, request, response, path) => {
    const collection = account.database(path.dbId).collection(path.collId);
    if (collection.read() && !readItem(collection, path.docId, request.headers["x-ms-documentdb-partitionkey"])) {
      response.statusCode = 404;
      return { code: "NotFound" };
    }
    return readDocument(account, request, response, path);
  };

  // The emulator lets an item with the same ID in another partition satisfy a patch condition.
  const patchModule = loadHandler("_patch-operations");
  const applyPatch = patchModule.patchOperation;
  patchModule.patchOperation = (collection, { condition, ...input }) => {
    const item = readItem(collection, input.id, input.partitionKey);
    if (item && condition && !query(`SELECT * ${condition}`).exec([item]).result.length) {
      return { statusCode: 412, body: { code: "PreconditionFailed" } };
    }
    return applyPatch(collection, input);
  };
}
