// Streams the numbers up to ?to=, one in each tenth of a second.

import { setTimeout } from "node:timers/promises";

/**
 * Answers a request, which has .method, .path, .query, .headers and .body.
 * @param {{query: Record<string, string>}} request
 */
export default async function* (request) {
  for (let n = 1; n <= Number(request.query.to ?? 3); n++) {
    yield `${n} from Node\n`;
    await setTimeout(100);
  }
}
