// Prints what @clickhouse/client sees at the URL that is given.
const { createClient } = require("@clickhouse/client");

async function main(url) {
  const client = createClient({ url, database: "db", compression: { request: true, response: true } });
  console.log(await client.ping());

  const rollup = await client.query({
    query: `SELECT country, count() AS n, sum(revenue) AS revenue, max(user_id) FROM events
            WHERE event_date >= {since:Date} GROUP BY country ORDER BY country`,
    query_params: { since: "2025-03-01" },
  });
  const { meta, data, rows } = await rollup.json();
  console.log(JSON.stringify({ meta, data, rows }));

  const streamed = await client.query({
    query: "SELECT * FROM events WHERE event_date IN ('2025-06-30', '2025-07-01') ORDER BY 2, 3",
    format: "JSONEachRow",
  });
  for await (const batch of streamed.stream()) batch.forEach((row) => console.log(row.text));

  await client.command({ query: "CREATE OR REPLACE TABLE from_node ORDER BY country EMPTY AS SELECT country, 0::UInt64 AS n FROM events" });
  await client.insert({ table: "from_node", values: data, format: "JSONEachRow" });
  console.log(await (await client.query({ query: "SELECT sum(n) FROM from_node", format: "CSV" })).text());

  await client.query({ query: "SELECT no_such_column FROM events" }).catch((error) => console.log(error.code, error.type));
  await client.close();
}

main(process.argv[2]);
