// Gates a call through `spanseal gate --policy policy.yaml`. With SPANSEAL_GATE and SPANSEAL_CREDENTIAL set:
//   npm install && npx tsx agent.ts
import { randomUUID } from "node:crypto";
import { pay, type Refund } from "./payments.js";

async function gate(path: string, request: object) {
  const response = await fetch(`${process.env.SPANSEAL_GATE}/v1/${path}`, {
    method: "POST",
    headers: { authorization: `Bearer ${process.env.SPANSEAL_CREDENTIAL}`, "content-type": "application/json" },
    body: JSON.stringify({ request }),
    signal: AbortSignal.timeout(30_000),
  });
  const body = await response.json();
  if (!response.ok) throw new Error(body.message);
  return body.answer;
}

async function refund(args: Refund, work = pay): Promise<string> {
  const id = randomUUID();
  const verdict = await gate("authorize", { id, tool: { name: "refund" }, arguments: args, subject: "user:alice" });
  if (verdict.effect !== "allow") return `Not run: ${verdict.refusal?.reason ?? "It waits for approval."}`;
  let status = "failed";
  try {
    const result = await work(verdict.warrant, args);
    status = "executed";
    return result;
  } finally {
    await gate("finish", { call: id, status });
  }
}

console.log(await refund({ order: 42, amount: 19.99, note: "Zoë’s mug" }));
console.log(await refund({ order: 43, amount: 900 }));
// A tool that asks for more than was authorized gets nothing.
const greedy: typeof pay = (warrant, args) => pay(warrant, { ...args, amount: 900 });
console.log(await refund({ order: 43, amount: 5 }, greedy).catch((error) => error.message));
