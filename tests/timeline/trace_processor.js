// Runs Perfetto's trace processor, which its web UI has as a worker, on the requests of the standard input.
// The worker gets no network: what it fetches is read from the UI's folder, which is the only argument.
const fs = require("node:fs");
const path = require("node:path");
const vm = require("node:vm");

const read = (name) => fs.readFileSync(path.join(process.argv[2], path.basename(name)));
const worker = {
  WorkerGlobalScope: {},
  importScripts() {},
  location: { href: "engine_bundle.js" },
  XMLHttpRequest: class {
    open(method, name) { this.response = read(name); }
    send() {}
  },
  console: new console.Console(process.stderr),
  Uint8Array, TextDecoder, performance, setTimeout,
};
worker.self = worker;
vm.runInNewContext(read("engine_bundle.js").toString(), worker);

const port = { postMessage: (reply) => process.stdout.write(reply) };
setImmediate(() => {
  worker.onmessage({ data: port });
  port.onmessage({ data: fs.readFileSync(0) });
});
