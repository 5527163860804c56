// A certified OpenID provider, on loopback. Its sign-in page takes any password.
// node provider.js FOLDER_WITH_NODE_MODULES '{"port": ..., "clients": [...], "people": {...}, "subjectTypes": [...]}'

import { generateKeyPairSync, randomUUID } from "node:crypto";

const [folder, settings] = process.argv.slice(2);
const { Provider } = await import(`${folder}/node_modules/oidc-provider/lib/index.js`);
const { port, clients, people, subjectTypes } = JSON.parse(settings);
// The generator encodes the key itself. In Node 20, a later `export` deadlocks if garbage is collected during it.
const key = generateKeyPairSync("rsa", { modulusLength: 2048, privateKeyEncoding: { format: "jwk" } }).privateKey;

const provider = new Provider(`http://localhost:${port}`, {
  clients,
  subjectTypes,
  jwks: { keys: [key] },
  cookies: { keys: [randomUUID()] },
  // All else is its default. So it gives these only at UserInfo, to a client that asks for their scope.
  claims: { openid: ["sub"], profile: ["name", "tenant", "roles"], groups: ["groups"], email: ["email", "email_verified"] },
  findAccount: (_, accountId) => ({ accountId, claims: () => ({ sub: accountId, ...people[accountId] }) }),
});
provider.listen(port, "127.0.0.1");
