// Loaded into Gemini CLI before it starts. No setting stops the CLI from pasting in the file that an @word in
// a prompt or persona names, or from obeying a GEMINI.md or .env that it comes across. So the functions that
// look for those files are told that there are none. The agent's own tools still see every file.
const fs = require("node:fs");

delete process.env.NODE_OPTIONS; // keeps this out of the agent's shell

const LOOKUPS = /\b(resolveAtCommandPath|processFlat|findUpwardGeminiFiles|findEnvFile)\b/;
const isLookup = () => LOOKUPS.test(new Error().stack);
const missing = () => Promise.reject(Object.assign(new Error("no such file"), { code: "ENOENT" }));

for (const [module, name, nothing] of [
  [fs.promises, "access", missing],
  [fs.promises, "stat", missing],
  [fs, "existsSync", () => false],
]) {
  const real = module[name];
  module[name] = (...args) => (isLookup() ? nothing() : real(...args));
}
require("node:module").syncBuiltinESMExports();
