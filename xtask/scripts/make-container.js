// Creates the container that is named, with one signed request. `object_store` cannot.
const { createHmac } = require("node:crypto");

const { AZURE_STORAGE_ENDPOINT, AZURE_STORAGE_ACCOUNT, AZURE_STORAGE_KEY } = process.env;
const url = new URL(`${AZURE_STORAGE_ENDPOINT}/${process.argv[2]}?restype=container`);
const headers = { "x-ms-date": new Date().toUTCString(), "x-ms-version": "2023-11-03" };
const signed = [
  "PUT",
  ...Array(11).fill(""), // the standard headers, none of which is sent
  ...Object.entries(headers).map(([name, value]) => `${name}:${value}`),
  `/${AZURE_STORAGE_ACCOUNT}${url.pathname}`,
  "restype:container",
].join("\n");
const signature = createHmac("sha256", Buffer.from(AZURE_STORAGE_KEY, "base64")).update(signed);
headers.authorization = `SharedKey ${AZURE_STORAGE_ACCOUNT}:${signature.digest("base64")}`;

fetch(url, { method: "PUT", headers }).then(async (reply) => {
  if (!reply.ok) throw new Error(await reply.text());
});
