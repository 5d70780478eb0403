// Makes a compute pipeline of each .wgsl file in a folder, on Dawn's null backend.
// Prints a JSON object with Tint's or Dawn's message for each file that is refused.
//
//     node validate.js FOLDER [--any-limits]

import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { argv, exit, stdout } from "node:process";
import { create } from "webgpu";

const [folder, option] = argv.slice(2);
const gpu = create(["backend=null"]);
const adapter = await gpu.requestAdapter();
if (!adapter) {
  throw new Error("Dawn has no null adapter");
}
const device = await adapter.requestDevice({ requiredFeatures: ["subgroups"] });

/** @type {Record<string, string>} */
const refused = {};
for (const name of readdirSync(folder)) {
  device.pushErrorScope("validation");
  const module = device.createShaderModule({ code: readFileSync(join(folder, name), "utf8") });
  // Only a pipeline is checked against the limits, which are the standard's defaults here.
  if (option !== "--any-limits") {
    device.createComputePipeline({ layout: "auto", compute: { module } });
  }
  const error = await device.popErrorScope();
  if (error) {
    refused[name] = error.message;
  }
}
// Dawn keeps the event loop alive. It crashes if `gpu` is collected while the device is in use.
stdout.write(JSON.stringify(refused), () => exit(gpu ? 0 : 1));
