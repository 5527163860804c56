// The service that moves the money. It does nothing without a warrant for this very request. See docs/gate-service.md.
import { createHash } from "node:crypto";
import canonicalize from "canonicalize";
import { createRemoteJWKSet, jwtVerify } from "jose";

export type Refund = { order: number; amount: number; note?: string };
type Claims = { txn: string; scope: string; tctx: { salt: string; arguments_sha256: string } };

const keys = createRemoteJWKSet(new URL(`${process.env.SPANSEAL_GATE}/.well-known/jwks.json`));
const used = new Set<string>(); // In earnest, a unique key in the database that all your servers share.

export async function pay(warrant: string, refund: Refund): Promise<string> {
  const expected = { algorithms: ["EdDSA"], typ: "txntoken+jwt", audience: "payments", requiredClaims: ["exp"] };
  const { txn, scope, tctx } = (await jwtVerify<Claims>(warrant, keys, expected)).payload;
  const digest = createHash("sha256").update(tctx.salt + canonicalize(refund)).digest("hex");
  if (scope !== "refund" || digest !== tctx.arguments_sha256) throw new Error("The warrant is for another call.");
  if (used.has(txn)) throw new Error("The warrant was used before.");
  used.add(txn);
  return `Paid ${refund.amount} on order ${refund.order}.`;
}
