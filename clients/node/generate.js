// Streams an answer from vinotap, using the .proto files directly.
//
//   npm ci && node generate.js "What is this?" photo.jpg
import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const [question = "Say hello.", ...pictures] = process.argv.slice(2);
const includeDirs = [fileURLToPath(new URL("../../protos", import.meta.url))];
const definition = protoLoader.loadSync("vinotap/v1/generation.proto", { includeDirs });
const { GenerationService } = grpc.loadPackageDefinition(definition).vinotap.v1;
const target = process.env.VINOTAP_TARGET ?? "localhost:50051";
const client = new GenerationService(target, grpc.credentials.createInsecure());

const content = [...pictures.map((path) => ({ image: { data: readFileSync(path) } })), { text: question }];
const request = { messages: [{ role: "ROLE_USER", content }], maxTokens: 128, temperature: 0 };

try {
  let finished = false;
  for await (const event of client.generate(request)) {
    if (event.text) process.stdout.write(event.text);
    if (event.done) finished = true;
  }
  if (!finished) throw new Error("The stream ended before its final event.");
  process.stdout.write("\n");
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  client.close();
}
