// hack/lint puts these packages on NODE_PATH, so that the repository needs no node_modules.
const js = require("@eslint/js");
const globals = require("globals");

module.exports = [js.configs.recommended, { languageOptions: { globals: globals.node } }];
